"""Stored results: `Volumes`, the store and the output manifest."""
