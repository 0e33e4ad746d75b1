"""Reading, writing and describing a dataset's annotations."""
