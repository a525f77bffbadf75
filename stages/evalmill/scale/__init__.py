"""Past one process: shards and their merging, and Ray workers."""
