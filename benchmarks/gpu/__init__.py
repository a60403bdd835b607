"""samestep on one GPU, beside hand-tuned loops and Hugging Face's Trainer."""
