"""What the tasks need besides the trainer: readers, datasets, collators and plots."""
