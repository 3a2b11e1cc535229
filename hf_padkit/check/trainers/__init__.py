"""The check of a Trainer, with its own data, collator and loss."""
