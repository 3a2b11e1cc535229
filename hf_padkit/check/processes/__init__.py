"""Runs cases on several processes."""
