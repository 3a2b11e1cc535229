"""Plans passes over a model, runs them, and reads their results."""
