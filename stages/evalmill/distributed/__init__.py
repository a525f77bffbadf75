"""Past one process: workers, and merging shards."""
