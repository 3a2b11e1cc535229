"""Rows that hold sound or images."""
