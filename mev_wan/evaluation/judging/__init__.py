"""Asking a judge about videos."""
