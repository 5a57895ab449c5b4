"""Accuracy and speed benchmarks of hvx and its peers."""
