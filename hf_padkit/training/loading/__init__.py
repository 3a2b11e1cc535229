"""Which rows each step holds, how they are fetched, and whether they are sound."""
