"""Every causal model type in transformers, as a tiny random model, beside its own loss."""
