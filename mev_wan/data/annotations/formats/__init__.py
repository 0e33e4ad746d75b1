"""The annotation formats. Each reader respells its file as MEV's entries, and `entries` makes takes of those."""
