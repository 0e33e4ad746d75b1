"""Captions and labels from a model, their check against optical flow, and their review by people."""
