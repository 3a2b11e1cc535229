"""Which examples share a batch. Needs NumPy alone."""
