"""Tries each layout on a model, against the same examples run alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from hf_padkit.errors import describe
from hf_padkit.layout.record import Kind, Layout
from hf_padkit.models.anatomy import main_output
from hf_padkit.models.probe.hard_limit import PositionTables
from hf_padkit.models.probe.laboratory import CannotRunError
from hf_padkit.models.probe.rules import Verdict, layout_arguments
from hf_padkit.models.probe.specimen import Example, Specimen

# The other sets are for models that need more tokens than 3 to pool or convolve, or that have room for fewer than 12.
_LENGTH_SETS = ((3, 7, 12), (17, 22, 35), (2, 4, 7))
_TARGET_LENGTH = 5


def largest_gap(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> float:
    """The largest difference between two lists of results. Infinite where shapes differ or one holds NaN."""
    gaps = []
    for one, other in zip(ours, theirs, strict=True):
        if one.shape != other.shape:
            return np.inf
        gaps.append(float(torch.where(one == other, 0, one.float() - other.float()).abs().nan_to_num(np.inf).max()))
    return max(gaps)


class Trials:
    def __init__(self, model: nn.Module, rounding: float) -> None:
        self.specimen = specimen = Specimen(model)
        self.filler = (specimen.pad_id or 0) if specimen.reads_text else 0
        self.targets = [specimen.tokens(_TARGET_LENGTH) for _ in range(3)] if specimen.has_targets else []
        self.first_position = 0
        failures: list[Exception] = []
        for self.takes_mask, lengths in ((mask, lengths) for mask in (True, False) for lengths in _LENGTH_SETS):
            self.examples = [specimen.example(length) for length in lengths]
            self.tables = PositionTables(lengths[-1])
            try:
                outputs = [self._run_alone(0), self._run_alone(1)]
                with self.tables:
                    outputs.append(self._run_alone(2))
                self.alone = [main_output(output)[0] for output in outputs]
                break
            except Exception as error:
                failures.append(error)
        else:
            raise CannotRunError(f"a single example fails with {describe(failures[0])}")
        if largest_gap(self.alone, self.alone) > 0:
            raise CannotRunError("a single example gives NaN")
        self._pooled_alone = outputs[0].get("pooler_output") if isinstance(outputs[0], Mapping) else None
        self.output = self._output_axis()
        self._measure_rounding(rounding)

    def equal(self) -> Verdict:
        """Whether an example is unmoved by the other rows, with no padding anywhere."""
        mates = [self.specimen.example(self._size(2)) for _ in range(2)]
        try:
            results = self._run("right", [*mates, self.examples[2]], Verdict())
        except Exception as error:
            if self.specimen.pad_id is None and "pad" in str(error).lower():
                return Verdict("pad_id_mismatch", "its config has no pad id, so it cannot find a row's last token")
            return Verdict("examples_leak", f"a batch fails with {describe(error)}")
        if largest_gap(results[2:], self.alone[2:]) > self.tolerance:
            return Verdict("examples_leak", "rows of a batch change each other even without padding")
        return Verdict()

    def find_first_position(self) -> bool:
        """Looks for the positions that reproduce the model's own. False where it takes or heeds none."""
        if not self.specimen.reads_text:
            return False
        layout = Layout.of("right", [len(self.examples[2])])
        starts = dict.fromkeys([0, *(first for _, first in self.tables.lookups), self.filler + 1, 1])
        gaps = {}
        # An index beyond a table would be fatal on a GPU, so large pad ids are not tried as offsets.
        for first in (start for start in starts if start <= 3 or start in dict(self.tables.lookups).values()):
            try:
                output = self._run_alone(2, position_ids=layout.positions(first))
            except Exception:
                return False
            gaps[first] = largest_gap([main_output(output)[0]], self.alone[2:])
            if gaps[first] == 0:
                break
        self.first_position = min(gaps, key=lambda first: gaps[first])
        return gaps[self.first_position] <= self.tolerance

    def padded(self, kind: Kind, *, takes_positions: bool) -> Verdict:
        try:
            return self._padded(kind, takes_positions)
        except Exception as error:
            return Verdict("padding_leaks", f"a padded batch fails with {describe(error)}")

    def flat(self, *, takes_positions: bool, cache_switch: bool) -> Verdict:
        if self.output != "tokens" or not self.specimen.reads_text or self.specimen.has_targets:
            return Verdict("examples_leak", "it reads a whole row as one example")
        recipe = Verdict(positions=takes_positions, boundaries=True)
        try:
            verdict = self._flat(recipe, cache_switch)
            if not verdict.safe and (numbered := self._flat(replace(recipe, example_numbers=True), cache_switch)).safe:
                return numbered
            return verdict
        except Exception:
            try:  # it may just not take the boundaries as arguments
                return self._flat(Verdict(positions=takes_positions), cache_switch)
            except Exception as error:
                return Verdict("examples_leak", f"a flat row fails with {describe(error)}")

    def padded_targets(self) -> Verdict:
        """Whether the first steps of the decoder are unmoved by filler after them."""
        if not self.specimen.has_targets:
            return Verdict()
        longer = np.append(self.targets[2], [self.filler] * 4)[None]
        result = main_output(self._run_alone(2, decoder_input_ids=longer))[0]
        if largest_gap([result[:_TARGET_LENGTH]], self.alone[2:]) > self.tolerance:
            return Verdict("padding_leaks", "the decoder's outputs depend on how far its input is padded")
        return Verdict()

    def shifts_labels(self) -> bool:
        """Whether the loss ignores the first label."""
        if self.specimen.task != "causal_lm":
            return False
        labels = self.examples[0][None].copy()
        try:
            loss = float(self._run_alone(0, labels=labels)["loss"])
            labels[0, 0] = -100
            return loss == float(self._run_alone(0, labels=labels)["loss"])
        except Exception:
            return True

    def takes_use_cache(self) -> bool:
        try:
            self._run_alone(0, use_cache=False)
        except Exception:
            return False
        return True

    def _padded(self, kind: Kind, takes_positions: bool) -> Verdict:
        if kind == "left" and self.output == "other":
            return Verdict("wrong_padding_side", "its outputs cannot be traced back to left-padded inputs")
        verdict = Verdict()
        results = self._run(kind, self.examples, verdict)
        gap = largest_gap(results, self.alone)
        if takes_positions and (kind == "left" or gap > self.tolerance):
            # A model that derives its positions from the mask, or ignores them, gives the same bits either way.
            told = self._run(kind, self.examples, Verdict(positions=True))
            if largest_gap(told, results) > 0 and (told_gap := largest_gap(told, self.alone)) <= max(
                gap, self.tolerance
            ):
                verdict, results, gap = Verdict(positions=True), told, told_gap
        caveat = self._pooler_caveat()

        # The shapes stay as they are and only the filler changes, so rounding cannot explain a difference.
        other_filler = int(self.specimen.tokens(1)[0]) if self.specimen.reads_text else 3
        leaks = largest_gap(self._run(kind, self.examples, verdict, other_filler), results) > self.leak_tolerance
        if leaks and self.specimen.reads_text:
            verdict = replace(verdict, needs_pad_id=True)
            with self.specimen.shaken(~self._layout(kind, self.examples).real, 1.0):
                leaks = largest_gap(self._run(kind, self.examples, verdict), results) > self.leak_tolerance
        if leaks and kind == "left" and self.output == "example":
            return Verdict("wrong_padding_side", "its head reads the first column, which then holds padding")
        if leaks:
            return Verdict("padding_leaks", "what the padding holds reaches the real tokens, in spite of the mask")
        if gap > self.tolerance and kind == "left":
            return Verdict("wrong_position_ids", "it counts the padding as positions, and position_ids do not stop it")
        if gap > self.tolerance:
            return Verdict("padding_leaks", "its outputs depend on how wide the batch is")
        return replace(verdict, reason=caveat)

    def _flat(self, recipe: Verdict, cache_switch: bool) -> Verdict:
        results = self._run("flat", self.examples, recipe, cache_switch=cache_switch)
        caveat = self._pooler_caveat()
        neighbours = [self.specimen.example(self._size(0)), self.examples[1], self.specimen.example(self._size(2))]
        beside_others = self._run("flat", neighbours, recipe, cache_switch=cache_switch)
        if largest_gap(beside_others[1:2], results[1:2]) > self.leak_tolerance:
            return Verdict("examples_leak", "the examples of a flat row see each other")
        if largest_gap(results, self.alone) > self.tolerance:
            return Verdict("wrong_position_ids", "its positions do not restart with each example of a flat row")
        return replace(recipe, reason=caveat)

    def _pooler_caveat(self) -> str:
        """Bare encoders have a second output that reads column 0. Judged on the latest pass."""
        if not isinstance(self._pooled_alone, torch.Tensor):
            return ""
        pooled = self._latest["pooler_output"]
        if len(pooled) == len(self.examples) and largest_gap([pooled[:1]], [self._pooled_alone]) <= self.tolerance:
            return ""
        return "last_hidden_state is right, but pooler_output reads the first column; use hf_padkit.pool instead"

    def _measure_rounding(self, rounding: float) -> None:
        """Sets the tolerances from how far the outputs move when the embeddings move by one rounding unit."""
        with self.specimen.shaken(np.ones((1, len(self.examples[2])), dtype=np.bool_), rounding):
            moved = largest_gap([main_output(self._run_alone(2))[0]], self.alone[2:])
        # Masked logits hold a huge constant, which says nothing about the size of the others.
        scale = max(float(result[result.abs() < 1e8].abs().max()) for result in self.alone)
        noise = max(moved, rounding * scale)
        in_float32 = rounding < 1e-6
        self.tolerance = noise * (100 if in_float32 else 6)
        # Even at a fixed shape, a mixture of experts rounds differently when other tokens are routed elsewhere.
        self.leak_tolerance = noise * (8 if in_float32 else 2)

    def _output_axis(self) -> Literal["tokens", "targets", "example", "other"]:
        sizes = [len(result) if result.ndim else 0 for result in self.alone]
        if sizes == [len(example) for example in self.examples]:
            return "tokens"
        if self.specimen.has_targets and set(sizes) == {_TARGET_LENGTH}:
            return "targets"
        return "example" if len({result.shape for result in self.alone}) == 1 else "other"

    def _size(self, index: int) -> int:
        """The `length` that `Specimen.example` was given for this example."""
        return len(self.examples[index]) // len(self.specimen.example(1))

    def _layout(self, kind: Kind, examples: Sequence[Example]) -> Layout:
        return Layout.of(kind, [len(example) for example in examples])

    def _run_alone(self, index: int, **extra: Any) -> Any:
        examples = self.examples[index : index + 1]
        layout = self._layout("right", examples)
        arguments = layout_arguments(layout, Verdict(), mask=self.takes_mask)
        if self.targets:
            arguments["decoder_input_ids"] = self.targets[index][None]
        return self.specimen.run(layout, examples, arguments | extra)

    def _run(
        self,
        kind: Kind,
        examples: Sequence[Example],
        recipe: Verdict,
        filler: int | None = None,
        cache_switch: bool = True,
    ) -> list[torch.Tensor]:
        layout = self._layout(kind, examples)
        arguments = layout_arguments(
            layout, recipe, self.first_position, mask=self.takes_mask, cache_switch=cache_switch
        )
        if self.targets:
            arguments["decoder_input_ids"] = np.stack(self.targets)
        self._latest = self.specimen.run(layout, examples, arguments, self.filler if filler is None else filler)
        output = main_output(self._latest)
        if self.output == "tokens":
            return layout.split(output)
        if self.output == "other" and layout.has_padding:
            return [row[: len(alone)] for row, alone in zip(output, self.alone, strict=True)]
        return list(output)
