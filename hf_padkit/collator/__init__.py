"""UnifiedCollator, its pickles and the pad token."""
