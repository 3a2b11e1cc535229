"""What `predict`, `score` and `choose` have in common: each input is some examples, which run in audited passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.audit import Audit, Rerun, logits_fit
from hf_padkit.engine.planner import Planner, reuse_of_images
from hf_padkit.engine.prefix_cache import PrefixCache
from hf_padkit.engine.prefix_store import PrefixStore
from hf_padkit.engine.runner import Plan, Runner, run_plans
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.media.vision import reads_images

Part = TypeVar("Part")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Prepared(Generic[Part, Result]):
    """The examples of one input are its documents, windows or choices."""

    examples: list[Example]
    join: Callable[[list[Part]], Result]


@dataclass(frozen=True)
class Readout(Rerun[list[Part]]):
    """Takes a result for each example from a pass, and shows an audit the same for an example alone."""

    model: nn.Module
    planner: Planner

    @property
    def rules(self) -> ModelRules:
        return self.planner.rules

    @abstractmethod
    def __call__(self, batch: Pass) -> list[Part]: ...

    @abstractmethod
    def outputs_of(self, single: Pass, *, sparse: bool) -> torch.Tensor: ...

    def alone(self, batch: Pass, place: int, *, sparse: bool) -> torch.Tensor:
        single = self.planner.single_pass(batch.examples[place], batch.numbers[place])
        return self.outputs_of(single, sparse=self.uses_sparse_head and (sparse or not logits_fit(self.rules, single)))


@dataclass(kw_only=True)
class PassWork(ABC, Generic[Part, Result]):
    model: nn.Module
    collation: Collation
    """The collation, which `begin` binds to the model."""
    bitwise: bool = False
    max_batch_tokens: int | None = None
    truncation: bool = False
    max_input_length: int | None = None
    prefix_cache: PrefixCache | None = None
    _audit: Audit | None = field(default=None, init=False)

    @abstractmethod
    def readout_for(self, examples: Sequence[Example]) -> tuple[Readout[Part], Sequence[Example]]:
        """Return the readout with its planner, and the examples as they will run."""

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
        left, owners, parts = dict(ready), list[tuple[int, int]](), dict[int, dict[int, Part]]()

        def plan_for_the_rest() -> Plan[list[Part]]:
            nonlocal left, owners, parts
            left = left if streams else dict(ready)
            owners = [(number, at) for number, prepared in left.items() for at in range(len(prepared.examples))]
            parts = {number: {} for number in left}
            return self._plan([left[number].examples[at] for number, at in owners], streams=streams)

        for outcome in run_plans(plan_for_the_rest) if ready else ():
            for place, result in zip(outcome[0].numbers, outcome[1], strict=True) if outcome else ():
                number, at = owners[place]
                parts[number][at] = result
                if len(parts[number]) == len(left[number].examples):
                    in_order = [part for _, part in sorted(parts.pop(number).items())]
                    yield number, left.pop(number).join(in_order)
            yield None

    def _plan(self, examples: Sequence[Example], *, streams: bool) -> Plan[list[Part]]:
        readout, examples = self.readout_for(examples)
        planner, choice = readout.planner, readout.planner.choice
        work = planner.workload(examples, range(len(examples)))
        images = None if self.bitwise else reuse_of_images(self.model, planner.collation, examples)
        bitwise = self.bitwise and choice.strategy.batches
        prefixes = PrefixStore(self.prefix_cache) if planner.is_settled else None
        runner = Runner(self.model, choice.rules, infers=True, bitwise=bitwise, images=images, prefixes=prefixes)
        if self._audit:
            self._audit.look_at_the_model()
        # Every pass of a sharded model is a collective, and the other processes may have other inputs.
        elif not is_sharded(self.model):
            self._audit = Audit(self.model, every_call=True, streams=streams)
        return Plan(runner, work.passes(), readout, work.halve, self._audit, readout)
