"""Checking a judge against people: a blind sheet for them to fill in, and how far the answers agree."""
