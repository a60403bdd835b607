"""The model's parts: parameters and their shards, blocks, buffers and precision."""
