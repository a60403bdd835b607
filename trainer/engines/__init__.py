"""The engines. Each is imported only when a run uses it."""
