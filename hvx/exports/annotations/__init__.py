"""Exports in the formats of datasets and annotation tools."""
