"""Judged videos, in the official evaluator's files."""
