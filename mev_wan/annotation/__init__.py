"""From raw footage to a dataset: curation, segmentation, consensus, captioning, scoring and the audit."""
