"""The collator: from rows to one batch."""
