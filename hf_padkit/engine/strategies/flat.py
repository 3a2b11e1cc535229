"""The flat strategy: examples end to end in one row, which the attention keeps apart.

With sharing the row is a prefix tree, in which examples that begin alike share those positions:

examples  s t a a     tokens     s t a a s t b     with sharing  s t a a b
          s t b       positions  0 1 2 3 0 1 2                   0 1 2 3 2
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import numpy.typing as npt
from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.strategies.sharing import sharing_keys, why_not_to_share
from hf_padkit.engine.strategies.strategy import PADDING_WAS_ASKED_FOR, Needs, Obstacle, Pass, Strategy
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models.attention import NAME
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.models.attention.compiled import COMPILED_NAME
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.length_dependence import faults_of_a_wide_row
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.running_pass import running_with
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import alphabetical_order, shared_lengths
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import LOSS_WEIGHTS
from hf_padkit.rows.ragged import Array

# CUDA gathers each branch's keys. Other accelerators launch a kernel for each branch, so the positions must halve.
_LEAST_SHARED_FRACTION = {"cpu": 0.03, "cuda": 0.1}
_LEAST_SHARED_FRACTION_ELSEWHERE = 0.5
_LOAD_WITH_SDPA = 'Load the model with attn_implementation="sdpa".'
_A_LAUNCH_FOR_EACH = Obstacle("its attention would take one kernel launch for each example")


@dataclass(frozen=True)
class Flat(Strategy):
    attention: Literal["model's", "padkit's", "compiled"] = "padkit's"
    """The model's own must honour the boundaries as flash attention does. "compiled" is padkit's, inside the graph."""

    skips_padding = True
    builds_on = ("flat_on_padkit", "flat", "compiled_flat")  # what is wrong in one flat row is wrong in the others

    @property
    def traits(self) -> tuple[str, ...]:
        return ("sharing", "tree") if self.shares_prefixes else ("flat_row",)

    @property
    def uses_padkit_attention(self) -> bool:
        return self.attention != "model's"

    @property
    def can_be_compiled(self) -> bool:
        return self.attention == "compiled"

    @property
    def attention_route(self) -> str | None:
        if not self.uses_padkit_attention:
            return None
        return "in a tree" if self.shares_prefixes else "per example"

    @property
    def without_sharing(self) -> "Flat":
        return COMPILED_FLAT_ROW if self.can_be_compiled else FLAT_ROW if self.shares_prefixes else self

    def applies(self, facts: ModelFacts, needs: Needs) -> bool:
        # Bitwise passes and decoding run a compiled model's code as written.
        runs_compiled = facts.compiled and not (needs.bitwise or needs.decoding)
        if self.can_be_compiled or self.shares_prefixes:
            return self.can_be_compiled == runs_compiled
        insists = needs.padding_free is True
        if self.uses_padkit_attention:
            return facts.switchable_attention and (insists or not runs_compiled)
        return insists or not (facts.switchable_attention or runs_compiled)

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        obstacle = self._why_no_tree(facts, needs) if self.shares_prefixes else self._why_no_row(facts, rules, needs)
        if obstacle or not self.can_be_compiled:
            return obstacle
        if needs.images:
            return Obstacle("images may need a mask, and a compiled flat row has none")
        return _why_attention_stays(facts) if facts.device_type in ("cpu", "cuda") else _A_LAUNCH_FOR_EACH

    def _why_no_tree(self, facts: ModelFacts, needs: Needs) -> Obstacle | None:
        if needs.share_prefixes:
            if needs.bitwise or needs.decoding or needs.images:
                return Obstacle("a prefix tree serves neither bitwise results, decoding nor images")
            if facts.recurrent:
                return Obstacle("its recurrent or convolutional layers would read one branch after the other")
            if obstacle := _why_attention_stays(facts):
                return obstacle
        least_shared = _LEAST_SHARED_FRACTION.get(facts.device_type, _LEAST_SHARED_FRACTION_ELSEWHERE)
        return why_not_to_share(facts, needs, least_shared)

    def _why_no_row(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        if needs.padding_free is False:
            return PADDING_WAS_ASKED_FOR
        if faults := faults_of_a_wide_row(rules.length_faults):
            return Obstacle(f"{faults[0].reason} (length_dependent)")
        if needs.padding_free is True or self.can_be_compiled:
            return None
        why_slower = _why_padkits_is_slower if self.uses_padkit_attention else _why_the_models_is_slower
        return why_slower(facts, needs)

    def verdict(self, rules: ModelRules | None) -> Verdict:
        return Verdict(positions=True, boundaries=True) if rules is None else super().verdict(rules)

    def order(self, sequences: Sequence[Array]) -> Ints:
        """Without sharing, neighbours of equal length take one call of the attention kernel."""
        if self.shares_prefixes:
            return alphabetical_order(sequences)
        return np.argsort([-len(sequence) for sequence in sequences], kind="stable")

    def layout(self, sequences: Sequence[Array]) -> Layout:
        """With sharing, each sequence shares its beginning with the one before it."""
        if self.shares_prefixes:
            return Layout.tree([len(sequence) for sequence in sequences], shared_lengths(sequences))
        return super().layout(sequences)

    def arguments(self, rules: ModelRules | None, layout: Layout) -> Batch:
        positions = {"position_ids": layout.positions(rules.first_position if rules else 0)}
        no_cache = {"use_cache": False} if rules is None or rules.takes_use_cache else {}
        if self.can_be_compiled:
            return positions | _boundaries_as_tensors(layout) | no_cache
        if self.shares_prefixes:
            # The full mask stops Transformers from taking each jump in the positions for a new example.
            return super().arguments(rules, layout) | positions | no_cache
        # Transformers looks for boundaries in the positions only where there is no mask and no cache.
        verdict = self.verdict(rules)
        arguments = (positions if verdict.positions else {}) | (layout.boundaries() if verdict.boundaries else {})
        return arguments | ({"seq_idx": layout.example_numbers()} if verdict.example_numbers else {}) | no_cache

    def lay_out(self, collation: Collation, examples: Sequence[Example], numbers: list[int]) -> Pass:
        """A tree keeps the `labels` of a flat row, since examples may label a shared token differently."""
        if not self.shares_prefixes:
            return super().lay_out(collation, examples, numbers)
        flat = self.without_sharing.lay_out(collation, examples, numbers)
        tree, ids = (
            self.layout(sharing_keys(examples, has_decoder=False)),
            [example["input_ids"] for example in examples],
        )
        if tree.width == flat.positions and flat.strategy.verdict(collation.rules).safe:
            return flat
        inputs = as_tensors({"input_ids": tree.place(np.concatenate(ids), 0), **self.arguments(collation.rules, tree)})
        labels = {name: flat.inputs[name] for name in ("labels", LOSS_WEIGHTS) if name in flat.inputs}
        return replace(flat, positions=tree.width, inputs=inputs | labels, layout=tree, strategy=self)

    @contextmanager
    def active(self, model: nn.Module, rules: ModelRules, batch: Pass) -> Iterator[None]:
        with super().active(model, rules, batch), ExitStack() as stack:
            if self.uses_padkit_attention:
                stack.enter_context(padkit_attention(model, COMPILED_NAME if self.can_be_compiled else NAME))
            if self.shares_prefixes and not self.can_be_compiled:
                stack.enter_context(running_with(tree=batch.layout))
            yield


FLAT_ROW = Flat("flat_on_padkit", "flat", "one padding-free row, on padkit's attention")
FLAT_ROW_ON_OWN_ATTENTION = Flat(
    "flat", "flat", "one padding-free row, on the model's own attention", attention="model's"
)
COMPILED_FLAT_ROW = Flat(
    "compiled_flat", "flat", "one padding-free row, inside the compiled graph", attention="compiled"
)
PREFIX_TREE = Flat("prefix_tree", "flat", "a prefix tree, in which shared beginnings are computed once", True)
COMPILED_PREFIX_TREE = Flat("compiled_tree", "flat", "a prefix tree, inside the compiled graph", True, "compiled")


def _boundaries_as_tensors(layout: Layout) -> Batch:
    """Give a flat row and a tree the same inputs, so that one graph serves both. A plain number would be traced anew.

    examples  s t a a     tokens  s t a a b     cu_seq_lens_q  0 4 5 5 5 5
              s t b                             cu_seq_lens_k  0 4 7 7 7 7
    """
    unshared = layout.lengths if layout.shared is None else layout.lengths - layout.shared

    def edges(sizes: Ints) -> npt.NDArray[np.int32]:
        """Their number follows the width, so that a new number of examples is no new shape."""
        filling = layout.width - int(np.count_nonzero(unshared))
        return np.cumsum(np.pad(sizes[unshared > 0], (1, filling)), dtype=np.int32)

    return {"cu_seq_lens_q": edges(unshared), "cu_seq_lens_k": edges(layout.lengths)}


def _why_the_models_is_slower(facts: ModelFacts, needs: Needs) -> Obstacle | None:
    """Return why a flat row on the model's own attention would lose to padding."""
    if needs.bitwise or needs.decoding:
        return Obstacle(f"padkit cannot replace its {facts.attention} attention", _LOAD_WITH_SDPA)
    if "flash" not in (facts.attention or ""):
        return Obstacle(f"its {facts.attention} attention would span the whole row", _LOAD_WITH_SDPA)
    return None


def _why_padkits_is_slower(facts: ModelFacts, needs: Needs) -> Obstacle | None:
    """Return why a flat row on padkit's attention would lose to padding."""
    if needs.bitwise:
        return None
    if facts.compiled:
        return Obstacle("it is compiled, and decoding would trace it anew for every set of lengths")
    has_a_kernel = facts.device_type == "cpu" or (facts.device_type == "cuda" and not needs.decoding)
    return None if has_a_kernel else _A_LAUNCH_FOR_EACH


def _why_attention_stays(facts: ModelFacts) -> Obstacle | None:
    """Flash attention is replaced too, for what it cannot do itself."""
    if facts.switchable_attention or "flash" in (facts.attention or ""):
        return None
    return Obstacle(f"padkit cannot replace its {facts.attention} attention", _LOAD_WITH_SDPA)


def fit_a_flat_row(examples: Iterable[Example]) -> bool:
    """False where an example has holes in its mask, positions of its own, or pixels that belong to a whole row."""
    return not any(
        "position_ids" in row or "pixel_values" in row or not np.all(row.get("attention_mask", 1)) for row in examples
    )
