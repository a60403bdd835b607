"""Plain modules that know nothing of the trainer."""
