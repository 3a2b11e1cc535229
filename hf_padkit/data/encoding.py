"""Turns the usual dataset shapes into rows that are ready for a collator."""

from hf_padkit.data.prompts import prompt_ids

__all__ = ["prompt_ids"]
