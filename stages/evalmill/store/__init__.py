"""The run folder: its layout, manifest, tables and checkpoint."""
