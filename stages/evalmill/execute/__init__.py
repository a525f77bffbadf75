"""The execute stage: agents, and running them against the clock."""
