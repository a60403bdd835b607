"""Measurements of speed, memory and safety. `sh scripts/benchmark.sh --help` lists them."""
