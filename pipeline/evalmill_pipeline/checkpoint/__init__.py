"""A checksummed journal, moved into Parquet parts."""
