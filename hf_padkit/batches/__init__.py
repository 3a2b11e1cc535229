"""From rows to examples, and from examples to the arrays of one batch."""
