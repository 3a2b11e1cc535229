"""The consistency checker: cases, noise floor, diagnosis and report."""
