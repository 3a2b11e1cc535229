"""The inputs of a check that was given none. They need no download."""

from collections.abc import Sequence

import numpy as np

from hf_padkit.check.inputs.subject import (
    Array,
    Preprocessor,
    Subject,
)
from hf_padkit.engine.probe.image_trials import made_up_rows
from hf_padkit.engine.probe.inputs import ProbeInputs
from hf_padkit.models.introspection import (
    config_of,
)
from hf_padkit.rows.media.speech import Speech
from hf_padkit.rows.media.vision import Vision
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


def built_in_inputs(subject: Subject, vision: Vision, stretch: int) -> Sequence[object]:
    """They are short, since every case runs them several times."""
    if vision.is_on and vision.head.image_tokens:
        first, second = made_up_rows(vision, "A few coloured squares.")
        # PaliGemma takes no row without an image.
        return [first, *_TEXTS[: 0 if vision.takes_a_suffix else 1], second]
    if not subject.reads_text:
        return _clips(subject)
    # These classifiers read the state at the EOS, and demand equally many in every row.
    ends_inside = not (subject.rules.encoder_decoder and subject.rules.task.scores == "classes")
    if subject.tokenizer is not None:
        return [" ".join([text] * stretch) for text in built_in_texts(subject.tokenizer, ends_inside=ends_inside)]
    probe_inputs = ProbeInputs(subject.model)
    rows = [probe_inputs.example(length * stretch) for length in LENGTHS]
    if ends_inside and (token := subject.end_token) is not None:
        rows[_WITH_INNER_END][3] = token
    return rows


def built_in_texts(tokenizer: Preprocessor, *, ends_inside: bool = True) -> list[str]:
    ends = (getattr(text_part(tokenizer), name, None) for name in ("eos_token", "sep_token"))
    end = next(filter(None, ends), " ") if ends_inside else " "
    return [text.format(end=end) for text in _TEXTS]


def _clips(subject: Subject) -> list[dict[str, Array]]:
    if (extractor := Speech.of(subject.tokenizer).extractor) is not None:
        return [{"audio": _sound(seconds, extractor.sampling_rate)} for seconds in _SECONDS]
    probe_inputs, name = ProbeInputs(subject.model), subject.rules.input_name
    if subject.fixed_frames:
        frames = 2 * config_of(subject.model).max_source_positions
        return [{name: probe_inputs.example(frames // 8 + 1)[:frames].T} for _ in _SECONDS]
    return [{name: probe_inputs.example(int(seconds * 50))} for seconds in _SECONDS]


def _sound(seconds: float, rate: int) -> Array:
    """A gliding vowel that swells like syllables, over a little noise."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * (110 * seconds + 40 * time) * time
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6))
    noise = np.random.default_rng(len(time)).standard_normal(len(time))
    return np.asarray(0.2 * voice * np.sin(4 * np.pi * time) ** 2 + 0.01 * noise, dtype=np.float32)
