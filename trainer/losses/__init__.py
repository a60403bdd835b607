"""What a loss function may return, and losses over a whole global batch."""
