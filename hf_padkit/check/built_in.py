"""Inputs that need no download. They are short, since every case runs them several times."""

from typing import Any

import numpy as np
from torch import nn

from hf_padkit.check.examples import has_fixed_frames
from hf_padkit.check.subject import Array, end_token_of
from hf_padkit.models.anatomy import config_of
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.models.probe.specimen import Specimen
from hf_padkit.rows.speech import Speech
from hf_padkit.rows.tokenizing import text_part

# In no order of length, so that sorting shows, and five, which 2, 3 or 4 processes cannot share evenly.
_TEXTS = (
    "The baker opened the",
    "After a long and rainy week in the hills, the two hikers finally reached the",
    "Hi",
    "Grüße, мир, 中, سلام",
    "It ended.{end}Then a new story",
)
LENGTHS = (5, 23, 3, 14, 9)
_WITH_INNER_END = 4
_SECONDS = (0.7, 1.2, 0.4)


def built_in_inputs(model: nn.Module, tokenizer: Any, rules: ModelRules, stretch: int = 1) -> list[Any]:
    """`stretch` makes them longer, for models that cannot run on a few tokens."""
    if rules.input_name != "input_ids":
        return _clips(model, tokenizer, rules)
    # These classifiers read the state at the EOS, and demand equally many in every row.
    ends_inside = not (rules.encoder_decoder and rules.task == "sequence_classification")
    if tokenizer is not None:
        return [" ".join([text] * stretch) for text in built_in_texts(tokenizer, ends_inside=ends_inside)]
    specimen = Specimen(model)
    rows = [specimen.example(length * stretch) for length in LENGTHS]
    if ends_inside and (token := end_token_of(model, None, rules.vocab_size)) is not None:
        rows[_WITH_INNER_END][3] = token
    return rows


def built_in_texts(tokenizer: Any, *, ends_inside: bool = True) -> list[str]:
    ends = (getattr(text_part(tokenizer), name, None) for name in ("eos_token", "sep_token"))
    end = next(filter(None, ends), " ") if ends_inside else " "
    return [text.format(end=end) for text in _TEXTS]


def _clips(model: nn.Module, processor: Any, rules: ModelRules) -> list[Any]:
    if (extractor := Speech.of(processor).extractor) is not None:
        return [{"audio": _sound(seconds, extractor.sampling_rate)} for seconds in _SECONDS]
    specimen, config = Specimen(model), config_of(model)
    if has_fixed_frames(model, rules.input_name):
        frames = 2 * config.max_source_positions
        return [{"input_features": specimen.example(frames // 8 + 1)[:frames].T} for _ in _SECONDS]
    return [{rules.input_name: specimen.example(int(seconds * 50))} for seconds in _SECONDS]


def _sound(seconds: float, rate: int) -> Array:
    """A gliding vowel that swells like syllables, over a little noise."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * (110 * seconds + 40 * time) * time
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6))
    noise = np.random.default_rng(len(time)).standard_normal(len(time))
    return np.asarray(0.2 * voice * np.sin(4 * np.pi * time) ** 2 + 0.01 * noise, dtype=np.float32)
