"""Models behind an HTTP service, each through its own SDK."""
