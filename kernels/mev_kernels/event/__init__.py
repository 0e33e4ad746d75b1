"""The event attention op. `attention` is its entry, and `reference` its definition."""
