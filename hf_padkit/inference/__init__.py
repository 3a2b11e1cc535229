"""Left padding, `predict` and `generate`."""
