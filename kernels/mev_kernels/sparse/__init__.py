"""Block-sparse self-attention, and the two published methods that are built on it."""
