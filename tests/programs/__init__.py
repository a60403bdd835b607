"""Ordinary PyTorch programs, each run in a plain loop and on every backend."""
