"""The route for a GPU: prompts are prefilled by length, decoded together, and leave the batch as they finish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import numpy as np
import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer
from transformers.utils import ModelOutput

from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from hf_padkit.inference.generation.engine import Route
from hf_padkit.inference.generation.jobs import Job, advance
from hf_padkit.inference.generation.padded_cache import ShrinkingCache
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models import introspection
from hf_padkit.passes.planner import Workload
from hf_padkit.passes.runner import Runner
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.strategies.pass_size import pass_size_for
from hf_padkit.strategies.strategy import Pass

Forward = Callable[[Batch, Cache], ModelOutput]


@dataclass(eq=False)
class PaddedBatch(Route):
    always_shares: bool = False

    def __post_init__(self) -> None:
        model = self.runner.model
        self._device, self._constant = (
            introspection.device_of(model),
            dict[str, object](use_cache=True, return_dict=True),
        )
        self._constant |= {"logits_to_keep": 1} if introspection.takes(model, "logits_to_keep") else {}
        self.forget()

    def forget(self) -> None:
        self._cache, self._rows = ShrinkingCache(0, 0, 0, 0), list[tuple[Job, int]]()

    def step(self, jobs: Sequence[Job]) -> None:
        rules, wanted = self.runner.rules, [(job, row) for job in jobs for row in job.rows]
        if not jobs[0].steps:
            prompts, room = [job.request.prompt for job in jobs], max(job.request.most_new_tokens for job in jobs)
            runner, samples = Runner(self.runner.model, rules), jobs[0].request.rows
            self._cache = prefill(
                runner, self._forward, prompts, samples=samples, room=room, always_shares=self.always_shares
            )
            self._rows = wanted
        elif len(wanted) < len(self._rows):
            self._drop_all_but(set(wanted))
        lengths = np.array([job.ids.shape[1] for job, _ in self._rows])
        step = {
            "input_ids": np.array([job.ids[row, -1:] for job, row in self._rows]),
            "attention_mask": Layout.of("left", lengths).real.astype(np.int64),
        }
        if rules.left.positions:
            step["position_ids"] = lengths[:, None] - 1 + rules.first_position
        logits, places = self._forward(step, self._cache).logits, {row: at for at, row in enumerate(self._rows)}
        advance(jobs, logits[[places[row] for row in wanted], -1].to(self._device, torch.float32))
        if not any(job.rows for job in jobs):
            self.forget()

    def _forward(self, batch: Batch, cache: Cache) -> ModelOutput:
        return self.runner.model(**as_tensors(batch, self._device), **self._constant, **{CACHE_ARGUMENT: cache})

    def _drop_all_but(self, wanted: set[tuple[Job, int]]) -> None:
        rows, count = self._rows, len(wanted)
        holes = [place for place in range(count) if rows[place] not in wanted]
        movers = [place for place in range(count, len(rows)) if rows[place] in wanted]
        for hole, mover in zip(holes, movers, strict=True):
            rows[hole] = rows[mover]
        del rows[count:]
        needed = max(job.ids.shape[1] for job, _ in rows) - 1
        self._cache.shrink(holes, movers, count, self._cache.get_seq_length() - needed)


def prefill(
    runner: Runner, forward: Forward, prompts: Sequence[list[int]], *, samples: int, room: int, always_shares: bool
) -> ShrinkingCache:
    """A cache with `samples` rows for each prompt, which holds all of it but the last token.

    A common beginning, such as a system prompt, gets a pass of its own where that saves more than a pass costs.
    """
    rules, pass_size = runner.rules, pass_size_for(runner.model, runner.rules)
    contexts = [prompt[:-1] for prompt in prompts]
    lengths = np.array([len(context) for context in contexts])
    shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*contexts, strict=False)))
    shared = shared if always_shares or shared * (len(prompts) - 1) >= pass_size.pass_cost else 0

    def pass_over(numbers: list[int], pieces: list[list[int]], start: int) -> Pass:
        """Padded on the right, so that no padding lies between a piece and the `start` tokens before it."""
        layout = Layout.of("right", [len(piece) for piece in pieces])
        inputs = {
            "input_ids": layout.place(np.concatenate(pieces), rules.filler(None)),
            "attention_mask": np.pad(layout.real, ((0, 0), (start, 0)), constant_values=True).astype(np.int64),
        }
        if rules.left.positions:
            inputs["position_ids"] = layout.positions(rules.first_position + start)
        return Pass(numbers, layout.real.size, inputs=inputs)

    def cache_after(one: Pass, past: Sequence[DynamicLayer] = ()) -> Cache:
        cache = DynamicCache()
        for index, layer in enumerate(past):
            cache.update(*(states.expand(len(one.numbers), -1, -1, -1) for states in (layer.keys, layer.values)), index)
        forward(one.inputs, cache)
        return cache

    joint, past = ShrinkingCache(len(prompts), samples, int(lengths.max()), room), ()
    # Prompts of one token have nothing to prefill, but the cache's shapes must come from some pass.
    if shared or not lengths.all():
        [(_, beginning)] = runner.run([pass_over([0], [prompts[0][: max(shared, 1)]], 0)], cache_after)
        past = beginning.layers if shared else ()
        if len(ended := np.flatnonzero(lengths == shared)):
            joint.fill(ended, lengths[ended], beginning)

    def lay_out(members: Ints) -> Pass:
        return pass_over(members.tolist(), [contexts[at][shared:] for at in members], shared)

    work = Workload(lengths - shared, Budget(max_tokens=pass_size.tokens), pass_size.pass_cost, lay_out)
    for one, cache in runner.run(work.passes(np.flatnonzero(lengths > shared)), partial(cache_after, past=past)):
        joint.fill(np.array(one.numbers), lengths[one.numbers], cache)
    return joint
