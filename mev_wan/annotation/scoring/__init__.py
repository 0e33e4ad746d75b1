"""Quality scores for events, and retrieval recall for captions."""
