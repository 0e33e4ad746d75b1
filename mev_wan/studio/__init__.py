"""A page on which to drag a timeline and try it, with the model kept loaded."""
