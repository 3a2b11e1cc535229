"""The check of any function from a list of inputs to a result for each."""
