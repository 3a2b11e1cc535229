"""Measures what one model allows."""
