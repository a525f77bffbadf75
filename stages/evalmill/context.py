"""What an agent or a check is handed: its task, and model calls that are paced, traced and remembered."""
