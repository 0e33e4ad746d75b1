"""Finding copies of one video on both sides of a split."""
