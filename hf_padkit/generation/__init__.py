"""Generation in batches."""
