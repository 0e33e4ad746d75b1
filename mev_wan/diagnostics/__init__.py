"""Checking and timing the library on a user's own device and weights."""
