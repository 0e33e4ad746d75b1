"""The fast path for Wan: its transformer, pipeline, VAE and samplers."""
