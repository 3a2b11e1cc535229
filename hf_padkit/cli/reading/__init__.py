"""Streams examples from files as people save them. Commands use `examples.read_examples`."""
