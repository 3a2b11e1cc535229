"""What `predict`, `score` and `choose` have in common: each input is some examples, which run in audited passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.inference_passes import InferencePlan, audited_passes
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.media.vision import reads_images

Part = TypeVar("Part")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Prepared(Generic[Part, Result]):
    """The examples of one input are its documents, windows or choices."""

    examples: list[Example]
    join: Callable[[list[Part]], Result]


@dataclass(kw_only=True)
class PassWork(ABC, Generic[Part, Result]):
    model: nn.Module
    collation: Collation
    """`begin` binds it to the model."""
    bitwise: bool = False
    max_batch_tokens: int | None = None
    truncation: bool = False
    max_input_length: int | None = None

    @abstractmethod
    def plan(self, examples: Sequence[Example]) -> InferencePlan[Part]: ...

    @property
    def reads_media(self) -> bool:
        return self.collation.head.input_name != "input_ids" or reads_images(self.collation.tokenizer)

    def size_of(self, ready: Prepared[Part, Result]) -> int:
        return int(self.collation.lengths(ready.examples).sum())

    def failure_message(self, number: int, cause: str) -> str:
        return f"Input {number} cannot be run: {cause}"

    def results(
        self, ready: dict[int, Prepared[Part, Result]], *, streams: bool
    ) -> Iterator[tuple[int, Result] | None]:
        """After a mismatch, a stream goes on with its unfinished inputs, and a whole call starts again."""
        left = dict(ready)
        while left:
            owners = [(number, at) for number, one in left.items() for at in range(len(one.examples))]
            examples = [left[number].examples[at] for number, at in owners]
            parts: dict[int, dict[int, Part]] = {number: {} for number in left}
            for places, results in audited_passes(
                self.model, self.plan(examples), examples, redoes_its_call=not streams
            ):
                for (number, at), result in zip((owners[place] for place in places), results, strict=True):
                    parts[number][at] = result
                    if len(parts[number]) == len(left[number].examples):
                        own = parts.pop(number)
                        yield number, left.pop(number).join([own[at] for at in range(len(own))])
                yield None
            if left and not streams:
                left = dict(ready)
