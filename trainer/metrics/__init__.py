"""What a run logs, and where it goes."""
