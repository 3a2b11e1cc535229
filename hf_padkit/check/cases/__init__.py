"""Each way of batching that is held against the single runs."""
