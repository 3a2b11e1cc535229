"""Columns beside those of a shape that change how a row is read: nulls, marks and earlier turns."""
