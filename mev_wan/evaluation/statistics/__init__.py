"""Error bars, comparisons of methods, and agreement between raters."""
