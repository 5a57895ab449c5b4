"""Decode, encode and capture video. `loading.open_source` is the entry point for reading."""
