"""From users' files to datasets."""
