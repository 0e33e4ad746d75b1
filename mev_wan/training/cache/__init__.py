"""The cache of latents and text embeddings: its format, and the steps of `prepare`."""
