"""From a dataset to micro-batches, and back to outputs in order."""
