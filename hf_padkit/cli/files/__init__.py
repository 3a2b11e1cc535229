"""Turns a path into rows. Commands use `example_stream.read_examples`."""
