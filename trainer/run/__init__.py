"""A run as a whole: its folder, its settings, resuming, its final weights and advice."""
