"""Batch samplers and streams that group rows by length."""
