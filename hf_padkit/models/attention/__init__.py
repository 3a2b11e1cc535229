"""`attn_implementation="padkit"`: attention for each example of a padding-free row."""

NAME = "padkit"
