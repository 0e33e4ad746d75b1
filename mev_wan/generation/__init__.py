"""From requests to video files: plan, load, run, and record how each was made."""
