"""The collator, `encode` and the samplers."""
