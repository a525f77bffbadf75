"""The engine: bounded stages, pacing, retries and the checkpoint. It knows nothing of models."""
