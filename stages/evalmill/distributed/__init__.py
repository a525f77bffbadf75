"""Joins the folders of a run's shards."""
