"""Files that survive a crash: atomic writes, locks, versioned formats and content hashes."""
