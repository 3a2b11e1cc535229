"""Variable-length sequences for recurrent models."""

from hf_padkit.rnn.collator import SequenceBatch, SequenceCollator
from hf_padkit.rnn.running import run_rnn

__all__ = ["SequenceBatch", "SequenceCollator", "run_rnn"]
