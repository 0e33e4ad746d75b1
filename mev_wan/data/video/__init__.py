"""Finding, decoding and writing video files."""
