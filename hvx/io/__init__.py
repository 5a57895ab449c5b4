"""Entry points for reading a video and writing a corpus from Python."""
