"""Exports that span several results."""
