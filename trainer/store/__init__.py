"""Object storage, through fsspec. Nothing in here knows what a run or a checkpoint is."""
