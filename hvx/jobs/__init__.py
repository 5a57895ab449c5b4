"""Run the pipeline on videos: resumable results, corpora and shards."""
