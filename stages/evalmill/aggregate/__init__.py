"""From results to a decision: tables, statistics, comparison, gates and reports."""
