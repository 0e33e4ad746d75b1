"""From raw footage to a dataset: curation, segmentation, consensus, captioning, scoring and the audit.

Each stage is one function, which writes its files and returns the lines that say what it did. A rank that finishes
before the others returns none. `pace` stands for the keywords of `ask_all`.
"""
