"""Encode video, audio and images."""
