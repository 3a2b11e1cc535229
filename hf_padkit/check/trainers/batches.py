"""Takes a Trainer's first batches, sees what its loss does with them, and finds the examples inside."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import Trainer

from hf_padkit.batches.packing import PACKING_COLUMNS, documents_of
from hf_padkit.batches.unbatching import unbatch
from hf_padkit.check.cases.collator_case import find_rows
from hf_padkit.check.inputs.subject import LABEL_FIELDS, Array, CheckedExample, PlacedBatch, Span
from hf_padkit.check.trainers.copying import UnreadableError
from hf_padkit.compat.trainer_internals import prepared_inputs
from hf_padkit.errors import describe, ran_out_of_memory
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import backbone_of, core_of, is_encoder_decoder, main_output, unwrap
from hf_padkit.models.patching import patch
from hf_padkit.rows.fields import IGNORED

# These choose what the head returns, and do not reach the layers.
_FOR_THE_HEAD = ("num_items_in_batch", "logits_to_keep", "fused_lm_head", "skip_logits", "return_token_accuracy")


@dataclass(frozen=True)
class Loaded:
    batch: Batch
    rows: list[Any] | None
    """The collator was given these. They are not known for every kind of loader."""
    collate: Callable[[list[Any]], Any] | None


@dataclass(frozen=True)
class SeenBatch:
    placed: PlacedBatch
    """Its inputs are what the model was passed."""
    labels: torch.Tensor | None
    learnt: torch.Tensor | None
    """It is True at each position of the backbone's output that has a gradient."""


def first_batches(trainer: Trainer, count: int) -> list[Loaded]:
    calls: list[list[Any]] = []
    try:
        loader = trainer.get_train_dataloader()
        inner = getattr(loader, "base_dataloader", loader)
        collate = getattr(inner, "collate_fn", None)

        def recording(rows: Any) -> Any:
            calls.append(deepcopy(rows) if isinstance(rows, list) else [])
            return collate(rows)  # type: ignore[misc]

        with patch(inner, collate_fn=recording):
            batches = list(islice(loader, count))
    except Exception as error:
        raise UnreadableError(f"Its training loader fails with {describe(error)}.") from error
    if not batches:
        raise UnreadableError("Its training loader gives no batch.")
    if not all(isinstance(batch, Mapping) for batch in batches):
        raise UnreadableError(f"Its batches are of the type {type(batches[0]).__name__}, and not dicts of tensors.")
    return [
        Loaded(dict(batch), rows or None, collate)
        for batch, rows in zip(batches, [*calls, *[[]] * count], strict=False)
    ]


def seen_by_the_model(trainer: Trainer, loaded: Loaded, examples: list[CheckedExample]) -> SeenBatch:
    """It adds the batch's examples to `examples`."""
    call, learnt = _through_the_loss(trainer, loaded.batch)
    labels = loaded.batch.get("labels", call.get("labels"))
    labels = labels.cpu() if isinstance(labels, torch.Tensor) else None
    inputs = {name: value for name, value in call.items() if name not in (*LABEL_FIELDS, *_FOR_THE_HEAD)}
    if not isinstance(ids := inputs.get("input_ids"), torch.Tensor) or ids.ndim != 2:
        raise UnreadableError("Its loss does not pass the model rows of token ids.")
    inputs |= inputs_of_a_decoder(trainer.model, inputs, labels)
    documents = list(_documents_in(trainer, loaded.rows or ()))
    spans = _found(documents, inputs, labels)
    own_labels = [_labels_of(one) for one in documents] if spans else []
    placed = []
    for at, span in enumerate(spans or _marked(inputs)):
        own = {"labels": own_labels[at]} if own_labels and own_labels[at] is not None else {}
        cells = _cells_of(inputs, span, labels)
        placed.append(span._replace(member=len(examples)))
        examples.append(CheckedExample(len(examples), cells, span.length, own, bool(own)))  # type: ignore[arg-type]
    learnt = learnt if learnt is not None and learnt.shape == ids.shape else None
    return SeenBatch(PlacedBatch(inputs, placed, (len(ids), ids.shape[1])), labels, learnt)


def inputs_of_a_decoder(model: nn.Module, inputs: Batch, labels: torch.Tensor | None) -> Batch:
    """The check runs the model without its labels, from which an encoder-decoder would make these."""
    if not is_encoder_decoder(model) or inputs.get("decoder_input_ids") is not None:
        return {}
    if labels is None or not hasattr(core_of(model), "prepare_decoder_input_ids_from_labels"):
        raise UnreadableError("Its batches hold nothing for the model's decoder.")
    return {"decoder_input_ids": core_of(model).prepare_decoder_input_ids_from_labels(labels=labels)}


def _through_the_loss(trainer: Trainer, batch: Batch) -> tuple[Batch, torch.Tensor | None]:
    """Gives the model's first call, and the positions that the loss learns from. The layers keep no graph."""
    model, calls, states = unwrap(trainer.model), list[Batch](), list[torch.Tensor]()
    backbone = backbone_of(core_of(model))
    forward, run_layers = model.forward, backbone.forward

    def recording(*arguments: object, **options: object) -> object:
        given = dict(zip(("input_ids", "attention_mask"), arguments, strict=False)) | options
        calls.append(
            {
                name: value.cpu() if torch.is_tensor(value) else value
                for name, value in given.items()
                if value is not None
            }
        )
        return forward(*arguments, **options)

    def cut_off(*arguments: object, **options: object) -> object:
        with torch.no_grad():
            outputs = run_layers(*arguments, **options)
        if torch.is_grad_enabled() and not states:
            states.append(main_output(outputs).requires_grad_())
        return outputs

    vars(recording)["__wrapped__"] = forward  # Trainers read its signature
    try:
        with patch(backbone, forward=cut_off), patch(model, forward=recording), torch.enable_grad():
            loss = trainer.compute_loss(model, prepared_inputs(trainer, deepcopy(batch)))
    except Exception as error:
        advice = ""
        if ran_out_of_memory(error):
            advice = " Check a Trainer with a smaller batch."
        elif calls and "seq_idx" in calls[0]:
            advice = " hf_padkit.unpad(trainer.model) keeps packed documents apart without special kernels."
        raise UnreadableError(f"Its loss fails on a batch with {describe(error)}.{advice}") from error
    if not calls:
        raise UnreadableError("Its loss does not call the model's forward.")
    with suppress(Exception):
        return calls[0], (torch.autograd.grad(loss, states)[0] != 0).any(-1).cpu()
    return calls[0], None


def _documents_in(trainer: Trainer, rows: Sequence[Any]) -> Iterator[Batch]:
    """Yields each document of the rows without its own padding, or nothing unless all hold token ids."""
    if not all(isinstance(row, Mapping) and np.ndim(row.get("input_ids", 0)) == 1 for row in rows):
        return
    end = getattr(getattr(trainer.processing_class, "tokenizer", trainer.processing_class), "eos_token_id", None)
    for own in documents_of(rows, range(len(rows)), 0) or [[row] for row in rows]:
        for document in own:
            ids = np.asarray(document["input_ids"])
            real = np.asarray(document.get("attention_mask", np.ones_like(ids))) != 0
            # TRL's wrapped packing marks its documents by nothing but their end tokens.
            if getattr(trainer.args, "packing", False) and getattr(trainer.args, "packing_strategy", "") == "wrapped":
                yield from ({"input_ids": part} for part in np.split(ids, np.flatnonzero(ids[:-1] == end) + 1))
            else:
                yield dict(document) | {"input_ids": ids[real if real.any() else ~real], "real": real}


def _labels_of(document: Batch) -> Array | None:
    labels = np.asarray(document.get("labels", document.get("label")))
    if labels.dtype.kind not in "iuf":
        return None
    return labels[document["real"]] if labels.shape == document["real"].shape and not document["real"].all() else labels


def _found(documents: list[Batch], inputs: Batch, labels: torch.Tensor | None) -> list[Span] | None:
    """Looks for the dataset's own tokens, since the mask itself may be at fault."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    mask = mask.numpy() if mask is not None and mask.shape == ids.shape else None
    rows = dict(enumerate(one["input_ids"] for one in documents))
    if len(rows) < len(ids):
        return None
    unmasked = [torch.where(labels == IGNORED, ids, labels)] if labels is not None and labels.shape == ids.shape else []
    return next(filter(None, (find_rows(one.numpy(), mask, rows) for one in [ids, *unmasked])), None)


def _marked(inputs: Batch) -> list[Span]:
    """Goes by the mask and the marks of packing."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    if mask is not None and mask.shape != ids.shape:
        raise UnreadableError(f"Its attention_mask has the shape {list(mask.shape)}, and its rows hold no token ids.")
    real = np.ones(ids.shape, dtype=bool) if mask is None else mask.numpy() != 0
    packed = unbatch(inputs)
    spans = []
    for row, own in enumerate(real):
        columns = np.flatnonzero(own)
        if not len(columns) or columns[-1] - columns[0] >= len(columns):
            raise UnreadableError("A row of its attention_mask is empty or has gaps, and its rows hold no token ids.")
        edges = [columns[0], *(np.flatnonzero(packed.starts[row]) if packed else ()), columns[-1] + 1]
        spans += [Span(0, row, int(start), int(end - start)) for start, end in pairwise(edges)]
    return spans


def _cells_of(inputs: Batch, span: Span, labels: torch.Tensor | None) -> dict[str, Array]:
    """Gives the example's own inputs. It gets no positions, so that alone the model numbers them itself."""
    shape, cells = inputs["input_ids"].shape, {"attention_mask": np.ones(span.length, dtype=np.int64)}
    for name, value in inputs.items():
        if (
            not torch.is_tensor(value)
            or not value.ndim
            or name in (*PACKING_COLUMNS, "attention_mask", "decoder_attention_mask")
        ):
            continue
        if name == "decoder_input_ids":
            length = None if labels is None else len(np.trim_zeros(labels[span.row].numpy() != IGNORED, "b")) or 1
            cells[name] = value[span.row, :length].numpy()
        elif value.shape == shape:
            cells[name] = (value.float() if value.is_floating_point() else value)[span.row, span.columns].numpy()
        else:
            raise UnreadableError(f"Its batches hold `{name}`, which the check cannot divide among the examples.")
    return cells
