"""Error bars, and comparisons of methods."""
