"""The networks that implement `protocols.py`. No other package imports `transformers`."""
