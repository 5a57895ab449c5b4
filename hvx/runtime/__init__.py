"""Network execution: batching, crop sampling, CUDA graphs and precision."""
