"""Variable-length sequences for recurrent models."""

from hf_padkit.rnn.running import run_rnn
from hf_padkit.rnn.sequence_collator import SequenceBatch, SequenceCollator

__all__ = ["SequenceBatch", "SequenceCollator", "run_rnn"]
