"""Where each example sits in a batch. Needs torch alone."""
