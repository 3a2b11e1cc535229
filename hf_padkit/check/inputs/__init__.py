"""What a check works on: the model, its examples, and batches of them."""
