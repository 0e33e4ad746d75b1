"""Choosing the raw videos that are fit to annotate."""
