"""Pacing and retries under limits that are learnt from replies."""
