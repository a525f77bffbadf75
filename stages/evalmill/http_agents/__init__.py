"""Agents that run elsewhere: behind HTTP, or behind a user's adapter."""
