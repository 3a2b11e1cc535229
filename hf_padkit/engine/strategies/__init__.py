"""Each way of batching is one object, which says what rules it out, lays examples out and readies the model."""
