"""Variable-length sequences for recurrent models."""
