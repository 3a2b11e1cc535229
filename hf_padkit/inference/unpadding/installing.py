"""`unpad`: finds the Transformers models in a module, tries a plan on each, and puts the stand-ins in place."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Self
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_padkit.errors import PadkitError, describe
from hf_padkit.inference.unpadding.forwards import BackboneForward, HeadForward, PatchedForward, UnpadPlan
from hf_padkit.layout.record import Kind, Layout
from hf_padkit.models.introspection import (
    image_tokens_of,
    input_name_of,
    is_encoder_decoder,
    main_output,
    takes,
    token_embedding_of,
)
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.restoring import calls_go_unchanged, setting
from hf_padkit.models.tolerance import largest_gap
from hf_padkit.passes.planner import flat_row_fault
from hf_padkit.probe import trials
from hf_padkit.probe.cache import rules_for
from hf_padkit.probe.inputs import CannotRunError
from hf_padkit.probe.saving_trials import draws_noise_in_training, has_dropout, prefix_tree
from hf_padkit.probe.session import Probe, examine
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.ragged import Array

_in_place: WeakKeyDictionary[nn.Module, ref[PatchedForward]] = WeakKeyDictionary()


@dataclass
class UnpadHandle:
    """Ends `unpad` with `remove()`, or at the end of a `with` block."""

    patches: list[PatchedForward] = field(default_factory=list, repr=False)

    def remove(self) -> None:
        for patch in self.patches:
            patch.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def unpad(model: nn.Module, *, share_prefixes: bool | Literal["auto"] = "auto") -> UnpadHandle:
    """From now on, the model runs padded batches without their padding, and each row gets what it gets alone.

    Args:
        model: Any module. It acts on the Transformers models inside, and leaves alone those where it is on already.
        share_prefixes: "auto" computes once what rows begin with, where that changes nothing. True insists, or raises.

    Returns:
        A handle. Its `remove()` restores the model, and so does the end of a `with` block.

    Raises:
        PadkitError: For a model on which no layout of a padded batch is safe. The model is then unchanged.

    Example:
        >>> batch = {"input_ids": torch.tensor([[0, 0, 464]]), "attention_mask": torch.tensor([[0, 0, 1]])}
        >>> with unpad(model):
        ...     logits = model(**batch).logits
        >>> torch.allclose(logits[0, -1], model(torch.tensor([[464]])).logits[0, -1], atol=1e-3)
        True
    """
    if share_prefixes not in ("auto", True, False):
        raise PadkitError(f'share_prefixes is {share_prefixes!r}. Use "auto", True or False.')
    if not (found := list(_text_models_in(model)) if isinstance(model, nn.Module) else []):
        raise PadkitError(
            f"{type(model).__name__} holds no Transformers model that reads token ids. Pass one that does."
        )
    # All are planned first, so that a refusal leaves none of them changed.
    plans = [(one, *_plan_for(one, share_prefixes)) for one in found if not _is_on(one)]
    return UnpadHandle([patch for planned in plans for patch in _install(*planned).patches])


def _text_models_in(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield from [module] if input_name_of(module) == "input_ids" else []
    else:
        yield from dict.fromkeys(model for child in module.children() for model in _text_models_in(child))


def _backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """The innermost model that embeds the tokens, which heads may call directly. Of an encoder-decoder, the encoder."""
    outer = model.get_encoder() if is_encoder_decoder(model) else model
    embedding, parts = (
        token_embedding_of(outer),
        [part for part in outer.modules() if isinstance(part, PreTrainedModel)],
    )
    return next((part for part in reversed(parts) if embedding in part.modules()), model)


def _is_on(module: nn.Module) -> bool:
    return module in _in_place and (patch := _in_place[module]()) is not None and patch.active


def _install(model: PreTrainedModel, rules: ModelRules, plan: UnpadPlan) -> UnpadHandle:
    backbone, warned = _backbone_of(model), set[str]()
    patches: list[PatchedForward] = (
        [] if _is_on(backbone) or plan.needs_token_types else [BackboneForward(backbone, plan, plan.rules, warned)]
    )
    patches += [] if backbone is model else [HeadForward(model, plan, rules, warned)]
    _in_place.update({patch.module: ref(patch) for patch in patches})
    return UnpadHandle(patches)


def _plan_for(model: PreTrainedModel, share_prefixes: bool | Literal["auto"]) -> tuple[ModelRules, UnpadPlan]:
    backbone = _backbone_of(model)
    inner = rules_for(backbone, [trials.flat_on_padkit, *trials.PADDING, prefix_tree])
    rules = rules_for(model, [trials.first_label_unused, trials.equal])
    flat = (
        inner.flat_on_padkit.safe or (inner.flat.safe and "flash" in (inner.attention or ""))
    ) and not flat_row_fault(model)
    layouts = [True] * flat + [False] * inner.verdict(inner.padded_kind()).safe
    sides: list[Kind | None] = ["right", "left"] if rules.output == "example" else [None]
    cause: str | None = f"{inner.right.reason} ({inner.right.cause})"
    for plan in (UnpadPlan(inner, is_flat, side) for is_flat in layouts for side in sides):
        try:
            if (cause := examine(model, rules, partial(_why_it_fails, plan))) is None:
                return rules, _with_sharing(backbone, plan, share_prefixes)
        except CannotRunError as error:
            cause = f"it could not be measured, since {error}"
    if image_tokens_of(model) and takes(model, "token_type_ids"):
        with suppress(Exception):
            if examine(model, rules, _pads_with_token_types):
                return rules, UnpadPlan(inner, flat=False, needs_token_types=True)
    if not rules.equal.safe and rules.equal.cause != "unknown":
        cause = f"{rules.equal.reason} ({rules.equal.cause})"
    raise PadkitError(f"{rules.name} cannot be unpadded: {cause}. {rules.advice('right')}")


def _pads_with_token_types(probe: Probe) -> bool:
    def run(examples: Sequence[Array]) -> list[torch.Tensor]:
        layout = Layout.of("right", [len(example) for example in examples])
        types = np.concatenate([np.arange(length) // 2 > 0 for length in layout.lengths]).astype(np.int64)
        arguments = {"attention_mask": layout.real.astype(np.int64), "token_type_ids": layout.place(types, 0)}
        return layout.split(main_output(probe.inputs.run(layout, examples, arguments, probe.inputs.tokens(1)[0])))

    examples = probe.singles.examples
    reference = probe.inputs.reference(lambda: [run([example])[0] for example in examples], probe.rounding)
    return reference.agrees(run(examples))


def _with_sharing(backbone: PreTrainedModel, plan: UnpadPlan, share_prefixes: bool | Literal["auto"]) -> UnpadPlan:
    if share_prefixes and plan.flat and plan.rules.prefix_tree.safe:
        noisy = has_dropout(backbone) or examine(backbone, plan.rules, draws_noise_in_training)
        return replace(plan, share_prefixes=share_prefixes, draws_noise=noisy)
    if share_prefixes is True:
        cause = plan.rules.prefix_tree.reason or flat_row_fault(backbone) or "it cannot run a padding-free row"
        raise PadkitError(f'{plan.rules.name} cannot share beginnings: {cause}. Use share_prefixes="auto".')
    return plan


def _why_it_fails(plan: UnpadPlan, probe: Probe) -> str | None:
    """The trial of a plan: the whole model's outputs and loss on batches that are padded as a stranger would."""
    singles, rules, losses = probe.singles, probe.rules, []
    try:
        with _install(probe.model, rules, plan), setting(calls_go_unchanged, False):
            batches = [_padded_by_a_stranger(probe, side) for side in ("right", "left")]
    except Exception as error:
        return f"an unpadded batch fails with {describe(error)}"
    for results, loss, pools_right in batches:
        if not (singles.reference.agrees(results) and pools_right):
            return "without its padding, a batch gives other results than its rows alone"
        losses.append(loss)
    return (
        None if singles.reference.explains(largest_gap(losses[:1], losses[1:])) else "its loss depends on the padding"
    )


def _padded_by_a_stranger(probe: Probe, side: Kind) -> tuple[list[torch.Tensor], torch.Tensor, bool]:
    singles, rules = probe.singles, probe.rules
    layout = Layout.of(side, [len(example) for example in singles.examples])
    arguments = {"attention_mask": layout.real.astype(np.int64)}
    if singles.targets:
        arguments["decoder_input_ids"] = np.stack(singles.targets)
    if rules.task.labels_each_token:
        labels = (
            np.concatenate(singles.examples)
            if rules.task.scores == "vocabulary"
            else np.zeros(layout.lengths.sum(), int)
        )
        arguments["labels"] = layout.place(labels, IGNORED)
    singles.latest = outputs = probe.inputs.run(layout, singles.examples, arguments, probe.inputs.tokens(1)[0])
    logits, loss = main_output(outputs), torch.zeros(1)
    with suppress(KeyError, TypeError):
        loss = outputs["loss"].reshape(1)
    return layout.split(logits) if rules.output == "tokens" else list(logits), loss, not singles.pooler_caveat()
