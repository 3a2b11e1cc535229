"""`choose`: labels each prompt with the answer that a language model finds likeliest."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.compat.pickling import pickled_as_part_of
from hf_padkit.engine.prefix_cache import PrefixCache
from hf_padkit.errors import PadkitError
from hf_padkit.inference.inputs import checked_model
from hf_padkit.inference.pass_work import Prepared
from hf_padkit.inference.results import Record
from hf_padkit.inference.scoring import Score, Scorer
from hf_padkit.inference.streaming import Errors, all_results, streamed_results
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.ragged import is_single
from hf_padkit.rows.shapes import is_chat
from hf_padkit.rows.tokenizing import Tokenizer


@pickled_as_part_of("hf_padkit")
@dataclass(frozen=True)
class Choice(Record):
    """The likeliest of one prompt's choices.

    Attributes:
        index: Its place among the choices. Of equally likely ones, it is the first.
        text: The choice itself.
        logprobs: The log-probability of each choice after the prompt, summed over its tokens.
        probabilities: Their softmax, so they add up to 1. A choice that begins others, as " Yes" begins " Yes,
            partly", first gives up their probability. `index` goes by these.

    Example:
        >>> [result] = choose(model, tokenizer, ["The baker opened the"], [" cloud", " door"])
        >>> result.index, result.text, round(sum(result.probabilities), 6)
        (1, ' door', 1.0)
    """

    index: int
    text: str
    logprobs: list[float]
    probabilities: list[float]


def choose(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompts: Iterable[object],
    choices: Iterable[str] | Iterable[Iterable[str]],
    *,
    stride: int | None = None,
    bitwise: bool = False,
    max_batch_tokens: int | None = None,
    accelerator: Accelerator | None = None,
    truncation: bool = False,
    max_input_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    chat_template_kwargs: Mapping[str, object] | None = None,
    prefix_cache: PrefixCache | None = None,
) -> list[Choice]:
    """Scores each choice as `score` scores the pair `(prompt, choice)`. A prompt is computed once for all of them.

    Args:
        model, tokenizer: As for `score`.
        prompts: Texts, chats, token ids or rows, as for `generate`. A chat that ends in the assistant's message is
            continued.
        choices: One list of texts for all prompts, or a list for each. After a plain text, a word needs its space,
            as in " yes".
        truncation: Cuts the beginning of a prompt that is too long, alike for all its choices.
        stride, bitwise, max_batch_tokens, accelerator, max_input_length, columns, chat_template_kwargs: As for `score`.
        prefix_cache: As for `score`.

    Returns:
        A `Choice` for each prompt, in order.

    Raises:
        PadkitError: As `score`, and for choices that are no texts, or not one list for each prompt.

    Example:
        >>> prompts = ["The baker opened the", "She drank a cup of"]
        >>> [one.text for one in choose(model, tokenizer, prompts, [" door", " tea"])]
        [' door', ' tea']
    """
    chats = ChatSettings(template_kwargs=chat_template_kwargs)
    work = _Chooser(
        model=checked_model(model, tokenizer, keep_compiled=not bitwise),
        collation=Collation(tokenizer=tokenizer, columns=columns, chats=chats),
        choices=_listed(choices),
        stride=stride,
        bitwise=bitwise,
        max_batch_tokens=max_batch_tokens,
        truncation=truncation,
        max_input_length=max_input_length,
        prefix_cache=prefix_cache,
    )
    return all_results(work, prompts, accelerator)


def choose_iter(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompts: Iterable[object],
    choices: Iterable[str] | Iterable[Iterable[str]],
    *,
    skip: Iterable[int] = (),
    errors: Errors = "raise",
    stride: int | None = None,
    bitwise: bool = False,
    max_batch_tokens: int | None = None,
    accelerator: Accelerator | None = None,
    truncation: bool = False,
    max_input_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    chat_template_kwargs: Mapping[str, object] | None = None,
    prefix_cache: PrefixCache | None = None,
) -> Iterator[tuple[int, Any]]:
    """As `choose`, but hands over each result as soon as it is finished, and reads the prompts a few thousand ahead.

    Args:
        model, tokenizer, prompts, choices, stride, bitwise, max_batch_tokens, accelerator: As for `choose`.
        truncation, max_input_length, columns, chat_template_kwargs, prefix_cache: As for `choose`.
        skip, errors: As for `predict_iter`.

    Returns:
        An iterator of `(index, result)`, in the order of finishing.

    Raises:
        PadkitError: As `predict_iter`.

    Example:
        >>> dict(choose_iter(model, tokenizer, ["She drank a cup of"], [" door", " tea"]))[0].text
        ' tea'
    """
    chats = ChatSettings(template_kwargs=chat_template_kwargs)
    work = _Chooser(
        model=checked_model(model, tokenizer, keep_compiled=not bitwise),
        collation=Collation(tokenizer=tokenizer, columns=columns, chats=chats),
        choices=_listed(choices),
        stride=stride,
        bitwise=bitwise,
        max_batch_tokens=max_batch_tokens,
        truncation=truncation,
        max_input_length=max_input_length,
        prefix_cache=prefix_cache,
    )
    return streamed_results(work, prompts, accelerator, skip, errors)


def _listed(choices: Any) -> list[Any]:
    if (is_single(choices) and not isinstance(choices, Iterable)) or isinstance(choices, str | set | frozenset):
        raise PadkitError(f'choices is {choices!r:.60}. Give it a list of texts, such as [" yes", " no"].')
    return list(choices)


@dataclass(kw_only=True)
class _Chooser(Scorer[Choice]):
    choices: list[Any]

    def begin(self, total: int | None) -> None:
        if total is not None and len(self.choices) != total:
            self._require_shared_choices(total)
        super().begin(total)

    def _require_shared_choices(self, prompts: int) -> None:
        if not self._are_shared:
            raise PadkitError(
                f"choices has {len(self.choices)} entries for {prompts} prompts. Give one list of texts for all "
                "prompts, or a list of texts for each."
            )

    def ready(self, rows: dict[int, object]) -> dict[int, Prepared[Score, Choice]]:
        shared = self._are_shared
        if max(rows) >= len(self.choices):
            self._require_shared_choices(max(rows) + 1)
        texts = {number: _texts_in(self.choices if shared else self.choices[number], number) for number in rows}
        encoded = self.continuations.rows({at: (self._context(row, at), texts[at]) for at, row in rows.items()})
        numbers = [number for number, own in encoded.items() for _ in own]
        each = iter(self.windows_of([row for own in encoded.values() for row in own], numbers))
        ready = {}
        for number, own in texts.items():
            windows = list(islice(each, len(own)))
            join = partial(_choice, own, [len(of_one) for of_one in windows])
            ready[number] = Prepared([window for of_one in windows for window in of_one], join)
        return ready

    @property
    def _are_shared(self) -> bool:
        return all(map(is_single, self.choices))

    def _context(self, prompt: object, number: int) -> object:
        """Ids become a row, which may have texts after it."""
        if isinstance(prompt, str | Mapping) or is_chat(prompt):
            return prompt
        return self.continuations.reader.as_row(prompt, number)


def _texts_in(choices: Any, number: int) -> list[str]:
    if is_single(choices) or not len(choices) or not all(isinstance(one, str) and one for one in choices):
        raise PadkitError(
            f"Prompt {number} has the choices {choices!r:.60}. Give it a list of texts that are not empty, such as "
            '[" yes", " no"].'
        )
    return [str(one) for one in choices]


def _choice(texts: Sequence[str], window_counts: Sequence[int], scores: list[Score]) -> Choice:
    left = iter(scores)
    windows = [list(islice(left, count)) for count in window_counts]
    logprobs = [sum(window.logprob for window in own) for own in windows]
    tokens = [tuple(token for window in own for token in window.token_ids) for own in windows]
    logprob_of = dict(zip(tokens, logprobs, strict=True))
    values = torch.tensor([_without_longer_choices(own, logprob_of) for own in tokens], dtype=torch.float64)
    return Choice(index := int(values.argmax()), texts[index], logprobs, values.softmax(0).tolist())


def _without_longer_choices(choice: tuple[int, ...], logprob_of: Mapping[tuple[int, ...], float]) -> float:
    """Return the log-probability that an answer begins with this choice, and with none that goes on from it."""
    longer = [other for other in logprob_of if other[: len(choice)] == choice != other]
    nearest = (other for other in longer if not any(other[: len(between)] == between != other for between in longer))
    taken = sum(math.exp(min(0, logprob_of[other] - logprob_of[choice])) for other in nearest)
    return logprob_of[choice] + (math.log1p(-taken) if taken < 1 else -math.inf)
