"""Propagate masks from keyframes to the frames between them."""
