"""Short programs to copy, on data that needs no download."""
