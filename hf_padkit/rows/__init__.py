"""What a row is, and its tokens, labels and length. Needs no torch."""
