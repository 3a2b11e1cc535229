"""Rows of speech: audio to features, transcripts to labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Self

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import Row
from hf_padkit.rows.ragged import Array, Cell, as_array, is_single
from hf_padkit.rows.tokenizing import Tokenizer, require_text, require_tokenizer, text_part, tokenize

if TYPE_CHECKING:
    from transformers import SequenceFeatureExtractor

_TRANSCRIPTS = ("text", "sentence", "transcription", "transcript")
_WHISPER_FRAMES = 3000


@dataclass(frozen=True)
class Speech:
    extractor: "SequenceFeatureExtractor" = None
    tokenizer: Tokenizer = None
    decoder_start: int | None = None
    truncation: bool = False
    any_length: bool = False
    """Whisper transcribes a long clip window by window."""

    @classmethod
    def of(
        cls, processor: object, decoder_start: int | None = None, truncation: bool = False, any_length: bool = False
    ) -> Self:
        extractor, tokenizer = getattr(processor, "feature_extractor", processor), text_part(processor)
        if not hasattr(extractor, "sampling_rate"):
            extractor = None
        if decoder_start is None and getattr(tokenizer, "prefix_tokens", None) and hasattr(extractor, "nb_max_frames"):
            decoder_start = tokenizer.prefix_tokens[0]
        return cls(extractor, tokenizer, decoder_start, truncation, any_length)

    @property
    def takes_mask(self) -> bool:
        return bool(getattr(self.extractor, "return_attention_mask", True))

    def fixed_frames(self, row: Row) -> int | None:
        """How many frames a model like Whisper takes, whose features have time as their last axis."""
        if "input_features" not in row:
            return None
        if self.extractor is None:
            return _WHISPER_FRAMES if np.shape(row["input_features"])[-1:] == (_WHISPER_FRAMES,) else None
        return getattr(self.extractor, "nb_max_frames", None)

    def encoded(self, row: Row, number: int, *, transcribe: bool) -> Row:
        """A row with the model's features and labels, from a row that has either those or audio and a text."""
        result = dict(row)
        audio = result.pop("audio", None)
        if "input_values" not in row and "input_features" not in row:
            result |= self._features(self._samples(audio, row.get("sampling_rate"), number))
        if frames := self.fixed_frames(result):
            result["input_features"] = self._filled(result["input_features"], frames, number)
            result.pop("attention_mask", None)
        name = next((name for name in _TRANSCRIPTS if name in row), None)
        if transcribe and name and "labels" not in row and "label" not in row:
            require_tokenizer(self.tokenizer, f"Row {number}")
            result["labels"] = self._spelled(require_text(row[name], name, number), name, number)
        labels = result.get("labels")
        if labels is not None and not is_single(labels) and len(labels) > 1 and labels[0] == self.decoder_start:
            result["labels"] = labels[1:]  # the model puts its start token in front of the labels itself
        return result

    def _samples(self, audio: Cell, rate: int | None, number: int) -> Array:
        if self.extractor is None:
            raise PadkitError(f"Row {number} holds audio. Pass the model's processor in place of the tokenizer.")
        is_a_file = isinstance(audio, str | PathLike)
        if is_a_file:
            audio, rate = _read_file(audio, number)
        elif hasattr(audio, "get_all_samples") or (isinstance(audio, Mapping) and "array" in audio):
            audio, rate = audio["array"], audio["sampling_rate"]
        if rate not in (None, self.extractor.sampling_rate):
            wanted = self.extractor.sampling_rate
            fix = (
                f"Convert the file, as with `ffmpeg -i in.wav -ar {wanted} -ac 1 out.wav`, or pass the samples from "
                f"librosa.load(path, sr={wanted})."
                if is_a_file
                else f'Resample it, in a Dataset with dataset.cast_column("audio", Audio(sampling_rate={wanted})).'
            )
            raise PadkitError(f"Row {number}: `audio` is sampled at {rate} Hz, but the model takes {wanted}. {fix}")
        samples = _as_floats(audio, number)
        if samples.ndim != 1 or samples.size == 0:
            raise PadkitError(
                f"Row {number}: `audio` has the shape {list(samples.shape)}. Give it one channel of sound."
            )
        return samples

    def _features(self, samples: Array) -> Row:
        # One clip at a time, so that no batch mate enters its normalisation. Whisper's would cut a long clip unasked.
        options = {"truncation": self.truncation} if hasattr(self.extractor, "nb_max_frames") else {}
        features = self.extractor(samples, sampling_rate=self.extractor.sampling_rate, return_tensors="np", **options)
        return {name: values[0] for name, values in features.items()}

    def _filled(self, cell: Cell, frames: int, number: int) -> Array:
        features = as_array(cell, "input_features", number)
        if features.ndim != 2 or features.size == 0:
            raise PadkitError(
                f"Row {number}: `input_features` has the shape {list(features.shape)}, not [bins, frames]."
            )
        if features.shape[1] > frames and not self.truncation:
            if self.any_length:
                return features
            raise PadkitError(
                f"Row {number}: `input_features` has {features.shape[1]} frames, but the model takes {frames}. "
                "Split the clip, or pass truncation=True to cut it."
            )
        # The value that Whisper's log-mel scale gives to silence: 80 dB below the clip's peak, or the floor.
        silence = max(float(features.max()) - 2, -1.5)
        missing = max(frames - features.shape[1], 0)
        return np.pad(features[:, :frames], ((0, 0), (0, missing)), constant_values=silence)

    def _spelled(self, text: str, name: str, number: int) -> list[int]:
        ids: list[int] = tokenize(self.tokenizer, text)["input_ids"]
        if hasattr(self.tokenizer, "word_delimiter_token") and 2 * ids.count(self.tokenizer.unk_token_id) > len(ids):
            raise PadkitError(
                f"Row {number}: most letters of `{name}` are not in the tokenizer's alphabet. Normalise the "
                "transcripts first, for example with text.upper()."
            )
        return ids


def _as_floats(audio: Cell, number: int) -> Array:
    """Scale whole numbers as a sound file does. A list or an Arrow column has lost their size, which is usually 16."""
    samples = np.squeeze(as_array(audio, "audio", number))
    if samples.dtype.kind not in "iu" or not samples.size:
        return samples.astype(np.float32)
    kind = str(getattr(audio, "dtype", "")).removeprefix("torch.")
    scale, middle = {"uint8": (2**7, 2**7), "int8": (2**7, 0), "int32": (2**31, 0)}.get(kind, (2**15, 0))
    if np.abs(samples - middle).max() > scale:
        raise PadkitError(
            f"Row {number}: `audio` holds whole numbers of over 16 bits. Scale it to floats from -1 to 1."
        )
    return ((samples.astype(np.float64) - middle) / scale).astype(np.float32)


def _read_file(path: str | PathLike[str], number: int) -> tuple[Array, int]:
    try:
        import soundfile

        samples, rate = soundfile.read(path, dtype="float32")
    except (ImportError, OSError, RuntimeError) as error:
        raise PadkitError(
            f"Row {number}: `audio` names a file that could not be read ({error}). Check the path and that soundfile "
            "is installed, or give the samples themselves."
        ) from error
    return samples, rate
