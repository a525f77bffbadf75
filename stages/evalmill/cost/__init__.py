"""Prices, the budget, and what a run has spent."""
