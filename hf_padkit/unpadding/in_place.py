"""Calls whose tokens cannot move, such as those with a cache. Each gets its rows' own positions, or is refused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_padkit.batches.unbatching import Unbatched, as_array, sequences_in, unbatch
from hf_padkit.compat.transformers_internals import attention_of
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.session import Probe, Trial, trial
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Layout
from hf_padkit.models.introspection import main_output, setting_of, task_of
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.unpadding.calls import has_media, with_masked_tokens

_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "local_attention")


@trial(subject="a row with padding inside", kernels="model's")
def gaps(probe: Probe) -> Verdict:
    """Pass where only the mask and the positions say which tokens belong together."""
    subject, takes_positions = probe.singles.plain, probe.verdict(trials.positions).safe
    real = np.insert(np.ones(len(subject.inputs), np.bool_), [0, 3, 3, 3, 5], False)[None]
    ids = probe.inputs.tokens(real.size)[None]
    ids[real] = subject.inputs
    arguments = {"attention_mask": real.astype(np.int64)}
    if takes_positions:
        arguments["position_ids"] = (real.cumsum(1) - 1).clip(0) + probe.rules.first_position
    if subject.target is not None:
        arguments["decoder_input_ids"] = subject.target[None]
    output = main_output(probe.inputs.run(ids, arguments))[0]
    result = output[np.flatnonzero(real)] if probe.rules.output == "tokens" else output
    if probe.singles.alone(subject).agrees([result]):
        return Verdict(positions=takes_positions)
    return Verdict("padding_leaks", "its mask and positions alone do not decide what a token sees")


@dataclass(frozen=True)
class InPlace:
    """One call of a module that must leave each token in its column."""

    module: PreTrainedModel
    cause: str
    measure: Callable[[Sequence[Trial]], ModelRules]

    def columns_of(self, call: Batch) -> Unbatched | None:
        """Return where the examples sit, a cache's columns included, or None where nothing is left to make right."""
        mask, sequences = call.get("attention_mask"), sequences_in(call)
        has_choices = task_of(self.module).has_choices
        if "paged" in (attention_of(self.module.config) or "") or not isinstance(mask, torch.Tensor | None):
            return None  # Transformers' own batching has laid the call out
        if mask is not None and mask.ndim > 2 + has_choices:
            batch = self._in_a_mask_of_pairs(call)
            return batch if batch and not batch.is_whole else None
        count = sequences.shape[1 + has_choices]
        batch = unbatch(
            call | {"attention_mask": None if mask is None else mask[..., -count:]}, has_choices=has_choices
        )
        if batch and batch.is_packed:
            raise self._refusal("a row packs several documents", "Give each document a row of its own")
        if batch and (mask is None or mask.shape[-1] == count):
            batch = with_masked_tokens(self.module, call, batch)
        elif mask is not None:
            batch = unbatch({"attention_mask": mask})
        return batch if batch and batch.real.any() and not batch.is_whole else None

    def made_right(self, call: Batch, batch: Unbatched, *, keeps_positions: bool = True) -> Batch:
        """Return the call with the positions and labels of its rows alone."""
        rules, verdict = self.require_safe(batch, has_images=has_media(call))
        sequences = sequences_in(call)
        count = sequences.shape[len(batch.shape) - 1]
        if call.get("position_ids") is None or not keeps_positions:
            positions = batch.positions_alone(rules.first_position).reshape(batch.shape)[..., -count:]
            numbered = torch.as_tensor(positions, device=sequences.device)
            call = call | ({"position_ids": numbered} if verdict.positions else {})
        new = Unbatched((*batch.shape[:-1], count), batch.real[:, -count:], batch.starts[:, -count:])
        labels = call.get("labels")
        if rules.task.is_causal and labels is not None and (as_array(labels)[new.follows_a_gap] >= 0).any():
            raise self._refusal("padding would predict a label inside a row", "Pad each row at one end")
        has_token_labels = rules.task.labels_each_token
        return call | new.labels_as_alone(call, shifts_labels=rules.task.is_causal) if has_token_labels else call

    def require_safe(self, batch: Unbatched, *, has_images: bool = False) -> tuple[ModelRules, Verdict]:
        """Return the verdict on padding that is placed like this batch's, or raise."""
        is_inside, is_in_front = batch.has_gaps or batch.is_packed, batch.follows_padding.any()
        needed = [trials.right] if not batch.real[:, -1].all() else []
        needed += [trials.left_without_positions if has_images else trials.left] if is_in_front else []
        needed += [gaps] if is_inside else []
        rules = self.measure(needed)
        for each in needed:
            verdict, side = rules.verdict(each.name), "right" if each is trials.right else "left"
            # On the left, a caveat says that the pooler reads the padding.
            if not verdict.safe or (verdict.reason and side == "left"):
                where = "inside a row" if each is gaps else f"on the {side}"
                remedy = "Pad each row at one end." if each is gaps else rules.advice(side)  # type: ignore[arg-type]
                raise self._refusal(f"with padding {where}, {verdict.reason}", remedy.rstrip("."))
        width, window = batch.shape[-1], setting_of(self.module, *_WINDOWS)
        if batch.has_gaps and isinstance(window, int) and 0 < window < width:
            raise self._refusal(f"padding inside a row counts towards its window of {window}", "Pad on the left")
        layout = Layout.of("left" if is_in_front or is_inside else "right", batch.lengths, width=width)
        if faults := [fault for fault in rules.length_faults if fault.affects(layout)]:
            raise self._refusal(faults[0].reason, "Use one row in a batch")
        return rules, rules.verdict(needed[-1].name)

    def _in_a_mask_of_pairs(self, call: Batch) -> Unbatched | None:
        """A real token sees itself, and a document's first token sees none before it."""
        mask, (rows, count) = call["attention_mask"], sequences_in(call).shape[:2]
        sees = mask > -1e3 if mask.is_floating_point() and mask.ndim == 4 else mask != 0
        sees = sees.any(1) if sees.ndim == 4 else sees
        if sees.shape[1] == 1 and sees.shape[2] >= count:  # one row for all queries
            return unbatch({"attention_mask": sees[:, 0].expand(rows, -1)})
        if sees.shape[1:] != (count, count):
            if call.get("position_ids") is None and not sees[:, -1, 0].all():
                raise self._refusal("its mask does not show where each row begins", "Pass position_ids")
            return None
        sees = sees.expand(rows, -1, -1)
        real, looks_back = as_array(torch.stack([sees.diagonal(dim1=1, dim2=2), sees.tril(-1).any(2)]))
        batch = Unbatched((rows, count), real, real & ~looks_back & (real.cumsum(1) > 1))
        return batch if real.any() else None

    def _refusal(self, fault: str, remedy: str) -> PadkitError:
        return PadkitError(
            f"unpad cannot give each row of this call of {type(self.module).__name__} its own result. The tokens must "
            f"stay where they are, since {self.cause}, and {fault}. {remedy}."
        )
