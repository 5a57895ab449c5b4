"""Exports that matte people out of the source."""
