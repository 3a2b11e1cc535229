"""One collator for every task."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from numbers import Integral
from typing import Literal

from torch import nn
from transformers import BatchEncoding

from hf_padkit.batches.collation import Collation, Side
from hf_padkit.batches.masking import MaskSeeds
from hf_padkit.collator import pickles, when_made
from hf_padkit.collator.without_a_model import by_the_checkpoint
from hf_padkit.compat.pickling import PickledState, pickled_as_part_of, restored_values, versioned_state
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.image_trials import measure_with_images
from hf_padkit.engine.strategies.flat import FLAT_ROW_ON_OWN_ATTENTION
from hf_padkit.engine.strategies.padded import padding_on
from hf_padkit.engine.strategies.strategy import Strategy
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.field_table import FieldTable, Schema
from hf_padkit.rows.fields import ADAPTER_COLUMN
from hf_padkit.rows.shapes import require_usual_names
from hf_padkit.rows.tables import listed_rows
from hf_padkit.rows.tokenizing import Tokenizer
from hf_padkit.tasks import TaskName, task_named

_PADDING_TRIALS = (*trials.PADDING, trials.left, trials.first_label_unused)


@pickled_as_part_of("hf_padkit")
class UnifiedCollator:
    """Turns rows into a batch in which every example gets the result that it gets alone.

    Args:
        tokenizer: A tokenizer, or a processor for images or speech. It is never changed, and needs no
            pad token. May be None where a model is given and the rows are token ids.
        model: Tells the task, the safe layouts, the positions and the limits. It is measured once, and not kept.
            A Trainer gives the collator its own. Failing both, the tokenizer's checkpoint tells the safe layouts.
        task: What the labels mean. By default the model's head tells, or else the labels themselves.
        padding: "longest" or "max_length".
        padding_side: "right" or "left". By default the tokenizer's, unless only the other is safe for the model.
            Without a model, rows with labels are padded on the right.
        max_length: The most tokens that a row may have. A longer row raises unless `truncation` is on.
        truncation: Cuts long rows on the tokenizer's truncation side, all aligned fields together.
        pad_to_multiple_of: Rounds the width up, though never past the model's hard limit.
        padding_free: Joins the examples into one row, with the arguments that keep them apart.
        label_pad_token_id: The label that the loss ignores.
        pad_values: What pads each per-token field of your own, where that is not 0.
        mlm_probability: The share of tokens that masked language modelling predicts.
        seed: Seeds the masking. By default it follows torch's global generator.
        return_tensors: "pt" or "np".
        whole_word_mask: Masked language modelling hides whole words, each by mask tokens alone.
        columns: For raw rows, your own name for each usual column, as in `{"prompt": "q", "completion": "a"}`.
        train_on: Which of the assistant's turns in a raw chat get labels: "all" or "last".

    Returns:
        When it is called with a list of rows, a `BatchEncoding` for `model(**batch)`.

    Raises:
        PadkitError: For a bad row, or a layout under which the model would give a row another result than alone.

    Example:
        >>> batch = UnifiedCollator(tokenizer, model=model)([{"input_ids": [5, 6, 50256]}, {"input_ids": [7, 50256]}])
        >>> batch["labels"].tolist()
        [[5, 6, 50256], [7, 50256, -100]]
    """

    # What depends on the model. All else is in `__dict__`, which the collator shares with its views for other models.
    __slots__ = ("__dict__", "__weakref__", "_collation", "_unmeasured")

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        model: nn.Module | None = None,
        task: TaskName | None = None,
        padding: str | bool = "longest",
        padding_side: Side | None = None,
        max_length: int | None = None,
        truncation: bool = False,
        pad_to_multiple_of: int | None = None,
        padding_free: bool = False,
        label_pad_token_id: int = -100,
        pad_values: Mapping[str, float] | None = None,
        mlm_probability: float = 0.15,
        seed: int | None = None,
        return_tensors: str = "pt",
        whole_word_mask: bool = False,
        columns: Mapping[str, str] | None = None,
        train_on: Literal["all", "last"] = "all",
    ) -> None:
        collation = Collation(
            tokenizer=tokenizer,
            task=task_named(task),
            padding="longest" if padding is True else getattr(padding, "value", padding),  # type: ignore[arg-type]
            padding_side=padding_side,
            max_length=max_length,
            truncation=truncation,
            pad_to_multiple_of=pad_to_multiple_of,
            padding_free=padding_free,
            label_pad_token_id=label_pad_token_id,
            pad_values=dict(pad_values or {}),
            mlm_probability=mlm_probability,
            seed=seed,
            return_tensors=return_tensors,
            whole_word_mask=whole_word_mask,
            columns=columns,
            chats=ChatSettings(train_on),
            keep_own_padding=True,
        )
        _check_options(collation)
        self._collation, self._unmeasured = collation, model
        self._seeds = None if seed is None else MaskSeeds(seed)
        self._warned: set[str] = set()
        self._by_kind_of_rows: dict[tuple[Schema, bool], Collation] = {}
        if whole_word_mask and not self._measure().task.masks_tokens:
            raise PadkitError('whole_word_mask is for task="masked_lm". Pass that or such a model, or leave it out.')
        self._measure()
        self._check_layout()
        _announce()

    @property
    def tokenizer(self) -> Tokenizer:
        """Trainer saves this beside the model where it was given no `processing_class`."""
        return self._collation.tokenizer

    def __call__(self, rows: Sequence[object]) -> BatchEncoding:
        if type(rows) is not list:
            rows = listed_rows(rows)
        if len(rows) == 0:
            raise PadkitError("The batch is empty. Pass at least one row.")
        collation = self._measure()
        seeds = self._seeds.draw(len(rows)) if self._seeds and collation.task.masks_tokens else None
        table = collation.table(rows, seeds=seeds)
        if collation.rules is None:
            collation = self._without_a_model(table)
        collation = collation.for_images(table) if table.images else collation
        batch, layout, targets = collation.lay_out(table, _strategy_of(collation))
        self._check_batch(collation, table, layout, targets)
        self._warn_without_labels(batch, table)
        if any(isinstance(row, dict) and ADAPTER_COLUMN in row for row in rows):
            names = collation.adapters_of(rows, range(len(rows)))
            batch |= _adapter_argument([names[number] for number in table.row_numbers], layout)
        return BatchEncoding(as_tensors(batch) if collation.return_tensors == "pt" else batch)

    def __getstate__(self) -> PickledState:
        values = pickles.stored(self._measure(), self._seeds, self._warned)
        ours = ("_collation", "_unmeasured", "_seeds", "_warned", "_by_kind_of_rows")
        return versioned_state(self, pickles.VERSION, values, ours)

    def __setstate__(self, state: PickledState) -> None:
        values = restored_values(self, state, pickles.VERSION, pickles.migrated, pickles.EARLIER_VERSIONS)
        (self._collation, self._seeds, self._warned), self._unmeasured = pickles.restored(values), None
        self._by_kind_of_rows = {}
        _announce()

    def _measure(self) -> Collation:
        """Asks the model for all that a batch may need to know, and then lets go of it."""
        if (model := self._unmeasured) is None:
            return self._collation
        rules = _measure_for(self._collation)(model)
        collation = self._collation.bound_to(model, rules)
        if collation.head.image_tokens:
            rules_for(model, [trials.left_without_positions])
            rules = measure_with_images(model, collation, _strategy_of(collation))
        self._collation = replace(collation, rules=rules)
        if rules.lasting:
            self._unmeasured = None
        return self._collation

    def _without_a_model(self, table: FieldTable) -> Collation:
        """Return what lays these rows out, going by the tokenizer's checkpoint. It is worked out once for each kind."""
        kind = (table.schema, any(table.images))
        if (collation := self._by_kind_of_rows.get(kind)) is None:
            collation = by_the_checkpoint(self._collation, table, _measure_for(self._collation))
            if collation.rules is None or collation.rules.lasting:
                self._by_kind_of_rows[kind] = collation
        return collation

    def _check_layout(self) -> None:
        """Refuses at once what no batch could do. A side is judged by each batch, since equal lengths need no pads."""
        collation, rules = self._collation, self._collation.rules
        if not collation.padding_free or rules is None:  # a Trainer may yet bring the model
            return
        rules.require(Layout.of("flat", [1, 1]))
        if rules.attention in ("sdpa", "eager") and rules.flat_on_padkit.safe:
            self._warn_once(
                f"{rules.name} uses {rules.attention} attention, which is right on a padding-free row but slow: its "
                'cost grows with the square of the whole row. Load the model with attn_implementation="padkit".'
            )

    def _check_batch(self, collation: Collation, table: FieldTable, layout: Layout, targets: Layout | None) -> None:
        rules = collation.rules
        if layout.kind == "flat" and (table.labels == "example" or "start_positions" in table.fixed):
            raise PadkitError(
                "These rows have one label or answer each, but a model scores a padding-free row as one example. "
                "Leave padding_free off."
            )
        if rules is None and layout.kind == "flat":
            raise PadkitError(
                "padding_free=True cannot be checked without the model, and in some models the examples of a flat "
                "row see each other. Pass model=, or leave padding_free off."
            )
        if rules is not None:
            rules.require(layout, targets if rules.encoder_decoder else None)
            rules.require_safe_tokens(layout, table)
            if "attention_mask" in table.tokens:
                sides: tuple[Side, Side] = ("left", "right")
                for side, pads in zip(sides, table.own_padding(), strict=True):
                    if pads.any():
                        rules.require(Layout(side, table.lengths - pads, layout.width))
        elif layout.kind == "left" and collation.seems_an_encoder:
            self._warn_once(
                "Left padding with an encoder's tokenizer: no position_ids are made, and most encoders then give "
                'other results. Pass model= so that this can be measured, or use padding_side="right".'
            )
        elif layout.has_padding and table.input_name != "input_ids" and not collation.reader.speech.takes_mask:
            raise PadkitError(
                "This feature extractor makes no attention mask, so its model hears the padding and a clip's result "
                "depends on its batch. Batch clips of equal length, as PadkitTrainer and predict do, or pass model=."
            )

    def _warn_without_labels(self, batch: Batch, table: FieldTable) -> None:
        labels = batch.get("labels")
        if labels is None or labels.dtype.kind != "i":
            return
        scored = labels[:, 1:] if self._collation.shifts(table) else labels
        ignored = self._collation.label_pad_token_id
        # The first row nearly always settles it.
        if not (scored[:1] != ignored).any() and not (scored != ignored).any():
            fix = (
                "Use larger batches or longer rows, so that some token is masked."
                if self._collation.task.masks_tokens
                else "Filter out rows whose answer was cut off, or whose completion_mask or assistant_masks is all 0."
            )
            message = f"Every label that this batch could score is {ignored}, so its loss is NaN. {fix}"
            warnings.warn(message, PadkitWarning, stacklevel=3)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, PadkitWarning, stacklevel=4)


def _measure_padding(model: nn.Module) -> ModelRules:
    return rules_for(model, _PADDING_TRIALS)


def _measure_flat_rows(model: nn.Module) -> ModelRules:
    return rules_for(model, (*_PADDING_TRIALS, trials.flat, trials.flat_on_padkit))


def _measure_for(collation: Collation) -> Callable[[nn.Module], ModelRules]:
    return _measure_flat_rows if collation.padding_free else _measure_padding


def _announce() -> None:
    for listener in when_made:
        listener()


def _adapter_argument(names: list[str | None], layout: Layout) -> Batch:
    if not any(names):
        return {}
    if None in names:
        raise PadkitError(f'Row {names.index(None)} has no `{ADAPTER_COLUMN}`. Name its adapter, or use "__base__".')
    if layout.kind == "flat" and len(set(names)) > 1:
        raise PadkitError("A padding-free row takes one adapter, and these rows name several. Leave padding_free off.")
    return {ADAPTER_COLUMN: names[: layout.shape[0]]}


def _strategy_of(collation: Collation) -> Strategy:
    """The caller runs the batch, so no attention can be switched on for it."""
    return FLAT_ROW_ON_OWN_ATTENTION if collation.padding_free else padding_on(collation.side)


def collation_of(collator: object) -> Collation | None:
    """What `collator` does, for those who form their own batches. None where it may do anything else as well."""
    if isinstance(collator, UnifiedCollator) and type(collator).__call__ is UnifiedCollator.__call__:
        # Whoever chooses the layout must be able to choose all of its padding.
        return replace(collator._collation, keep_own_padding=False)
    return None


def options_of(collator: UnifiedCollator) -> Collation:
    """Return the collator's options, and what it knows of its model."""
    return collator._collation


def collator_for(model: nn.Module, collator: UnifiedCollator, *, deferred: bool = False) -> UnifiedCollator:
    """Return a view of the collator that knows this model. `deferred` measures only once the view is called."""
    view = copy(collator)
    view.__dict__, view._unmeasured = vars(collator), model
    if not deferred:
        view._measure()
        view._check_layout()
    return view


def _check_options(options: Collation) -> None:
    choices: dict[str, tuple[object, ...]] = {
        "padding": ("longest", "max_length"),
        "padding_side": (None, "right", "left"),
        "truncation": (False, True),
        "padding_free": (False, True),
        "return_tensors": ("pt", "np"),
    }
    for name, allowed in choices.items():
        if getattr(options, name) not in allowed:
            raise PadkitError(f"{name} is {getattr(options, name)!r}. Use one of {', '.join(map(repr, allowed))}.")
    for name in ("max_length", "pad_to_multiple_of"):
        size = getattr(options, name)
        if size is not None and (not isinstance(size, Integral) or size < 1):
            raise PadkitError(f"{name} is {size!r}. Use a whole number of at least 1, or None.")
    require_usual_names(options.columns)
    if not 0 <= options.mlm_probability <= 1:
        raise PadkitError(f"mlm_probability is {options.mlm_probability!r}. Use a number from 0 to 1.")
    if isinstance(options.tokenizer, str | nn.Module):
        raise PadkitError("The first argument must be a loaded tokenizer or processor. Pass the model as model=.")
    if options.padding_free and (options.padding == "max_length" or options.pad_to_multiple_of):
        raise PadkitError('A padding-free row is never padded. Drop padding="max_length" and pad_to_multiple_of.')
