"""Running a recipe on Lightning, for the adapter and the segmenter alike: the Trainer, checkpoints and resuming."""
