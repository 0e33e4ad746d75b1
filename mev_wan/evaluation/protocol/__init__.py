"""What MEV-Eval fixes: its prompt records, the names of their videos, and the scoring rule."""
