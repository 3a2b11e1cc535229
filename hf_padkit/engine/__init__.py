"""The one path of every entry point: choose a strategy, plan the passes, run and audit them."""
