"""Evaluates in batches of like length, and returns each row once, in input order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, send_to_device
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from hf_padkit.compat.torch_internals import tree_flatten, tree_map, tree_map_only
from hf_padkit.compat.trainer_internals import GPU_COUNT
from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from hf_padkit.engine.planner import numbers_of
from hf_padkit.engine.processes import counts_by_kind, in_lockstep
from hf_padkit.engine.readouts import for_each_example
from hf_padkit.engine.strategies.padded import RIGHT_PADDING
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Layout
from hf_padkit.models.introspection import config_of
from hf_padkit.models.patching import patch, patch_method
from hf_padkit.rows.answers import without_its_answer
from hf_padkit.rows.fields import IGNORED, Row, Rows
from hf_padkit.rows.ragged import Array
from hf_padkit.training.engines import can_redo_a_step
from hf_padkit.training.loading.loaders import Step, fetch, is_stream, unchanged, worker_options
from hf_padkit.training.loading.schedule import ProcessGroup, batched
from hf_padkit.training.metrics import ComputeMetrics
from hf_padkit.training.overrides import is_sft, overrides_of
from hf_padkit.training.run_plan import Setup
from hf_padkit.training.setup import Reads
from hf_padkit.training.sft_metrics import metrics_over_labels
from hf_padkit.training.step_planners import RowPlanner, StepPlanner
from hf_padkit.training.stepping import calls_in, run_audited, weighted
from hf_padkit.training.weighted_labels import items_per_row

# Rows that one process holds and sorts at a time.
_WINDOW_OF_TEXT = 4096
_WINDOW_OF_OTHER_INPUTS = 128
# Each tensor that a worker hands over holds a file open.
_MOST_BATCHES_FROM_A_WORKER = 16

_OF_A_PROMPT = ("input_ids", "attention_mask", "labels")
# These come only in a pass with images, and have no row for each example.
_OUTPUTS_OF_IMAGES = ("rope_deltas", "image_hidden_states", "image_outputs")


@dataclass(frozen=True)
class _RowResult:
    number: int
    loss: float | None
    """The loss of the row's pass."""
    sharers: int
    """How many rows that loss is the sum over. 1 for a mean."""
    items: float
    predictions: object
    labels: object
    inputs: object
    document: int = 0


@dataclass(frozen=True)
class _Window:
    """This process's part of the rows that are evaluated together."""

    size: int
    """The rows of all processes."""
    step: Step
    batch: Batch | None
    """Its rows as one batch, for metrics that ask for it."""

    def pin_memory(self) -> "_Window":
        return replace(self, step=self.step.pin_memory())


@dataclass(frozen=True)
class _Windows(Dataset[_Window]):
    """Turns row numbers into a window. It holds no model, so DataLoader workers can run it."""

    rows: Rows
    planner: StepPlanner
    processes: ProcessGroup
    batch_size: int
    with_batch: bool

    def __getitems__(self, numbers: list[int]) -> _Window:
        share = self.processes.share(list(batched(numbers, self.batch_size)), 0, merge=self.planner.regroups)
        groups = [(fetch(self.rows, group), group) for group in share.groups]
        passes, batch = [one for group in groups for one in self.planner.passes(*group)], None
        if self.with_batch and isinstance(planner := self.planner, RowPlanner):
            examples = planner.prepare(*groups[0])
            batch = planner.lay_out(examples, numbers_of(examples), RIGHT_PADDING).inputs  # as the predictions
        elif self.with_batch:
            batch = passes[0].inputs
        return _Window(len(numbers), Step(passes, share.idle), batch)


def what_is_read(trainer: Trainer, *, loss_only: bool, returns_rows: bool) -> Reads:
    """padkit's metrics need only the likeliest tokens of a language model, which the sparse head can give."""
    if loss_only:
        return "loss"
    has_our_metrics = isinstance(trainer.compute_metrics, ComputeMetrics) and not trainer.preprocess_logits_for_metrics
    generates = getattr(trainer.args, "predict_with_generate", False)
    is_a_plain_step = not overrides_of(trainer, "prediction_step") or isinstance(trainer, Seq2SeqTrainer)
    return "guesses" if has_our_metrics and is_a_plain_step and not (generates or returns_rows) else "logits"


def _likeliest_tokens(outputs: Any, _labels: object) -> Any:
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    return logits.argmax(-1) if logits.is_floating_point() else logits


class Evaluation:
    def __init__(
        self, trainer: Trainer, setup: Setup, *, loss_only: bool, ignore_keys: list[str] | None, returns_rows: bool
    ) -> None:
        self.trainer, self.setup, self.args = trainer, setup, trainer.args
        self.loss_only, self.ignore_keys, self.returns_rows = loss_only, ignore_keys, returns_rows
        self._done: list[Pass] = []
        if setup.sees_images:
            usual = getattr(config_of(trainer.model), "keys_to_ignore_at_inference", [])
            self.ignore_keys = [*(usual if ignore_keys is None else ignore_keys), CACHE_ARGUMENT, *_OUTPUTS_OF_IMAGES]
        self.generates = getattr(self.args, "predict_with_generate", False)
        self.compute_metrics, self.preprocess = trainer.compute_metrics, trainer.preprocess_logits_for_metrics
        if isinstance(self.compute_metrics, ComputeMetrics):
            tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
            self.compute_metrics = self.compute_metrics.knowing(trainer.model, tokenizer, generated=self.generates)
            scores_a_vocabulary = setup.rules.task.scores == "vocabulary" and not self.generates
            if self.preprocess is None and scores_a_vocabulary and not returns_rows:
                self.preprocess = _likeliest_tokens

    def run(self, prefix: str) -> EvalLoopOutput:
        with metrics_over_labels(self.trainer, "eval", self.setup, self._done):
            return self._run(prefix)

    def _run(self, prefix: str) -> EvalLoopOutput:
        results: list[_RowResult] = []
        metrics: Row = {}
        scores_as_it_goes = self.args.batch_eval_metrics and self.compute_metrics is not None
        windows = self._windows()
        window = next(windows, None)
        while window is not None:
            done, batch, window = self._run_window(window), window.batch, next(windows, None)
            if scores_as_it_goes and done[0].labels is not None:
                as_tensors = tree_map_only(np.ndarray, self._on_device, self._joined(done))
                as_tensors["inputs"] = send_to_device(batch, self.args.device)
                metrics = self.compute_metrics(EvalPrediction(**as_tensors), compute_result=window is None)
                if not self.returns_rows:
                    done = [replace(row, predictions=None, labels=None, inputs=None) for row in done]
            results += done
        if not results:
            raise PadkitError("The dataset to evaluate has no rows.")
        joined = self._joined(results)
        if not self.args.eval_do_concat_batches:
            batches = [self._joined(rows) for rows in batched(results, self.args.eval_batch_size)]
            joined = {key: None if joined[key] is None else [batch[key] for batch in batches] for key in joined}
        if self.compute_metrics is not None and not scores_as_it_goes and joined["label_ids"] is not None:
            metrics = self.compute_metrics(EvalPrediction(**joined))
        metrics = denumpify_detensorize(dict(metrics))
        if scored := [(row.loss / row.sharers, row.items) for row in results if row.loss is not None and row.items]:
            losses, items = np.array(scored, dtype=np.float64).T
            metrics[f"{prefix}_loss"] = float(losses @ items / items.sum())
        metrics = {key if key.startswith(f"{prefix}_") else f"{prefix}_{key}": value for key, value in metrics.items()}
        return EvalLoopOutput(joined["predictions"], joined["label_ids"], metrics, len(results))

    def _windows(self) -> Iterator[_Window]:
        args, setup, batch_size = self.args, self.setup, self.args.per_device_eval_batch_size
        reads_text = setup.rules.input_name == "input_ids" and not setup.sees_images
        batches = -(-(_WINDOW_OF_TEXT if reads_text else _WINDOW_OF_OTHER_INPUTS) // batch_size)
        if args.dataloader_num_workers:
            batches = min(batches, _MOST_BATCHES_FROM_A_WORKER)
        size = (1 if args.batch_eval_metrics else batches) * batch_size * args.world_size
        workers = worker_options(args)

        def windows_over(rows: Rows, planner: StepPlanner) -> _Windows:
            # Metrics get, for each row, the loss of its stock batch.
            planner = planner.keeping_batches() if "loss" in args.include_for_metrics else planner
            with_batch = args.batch_eval_metrics and "inputs" in args.include_for_metrics
            return _Windows(rows, planner, ProcessGroup(args.process_index, args.world_size, 1), batch_size, with_batch)

        if not is_stream(setup.rows):
            numbers = list(batched(range(len(setup.rows)), size))
            options: Row = workers | {"pin_memory": args.dataloader_pin_memory, "collate_fn": unchanged}
            yield from DataLoader(windows_over(setup.rows, setup.planner), batch_sampler=numbers, **options)
            return
        stream = setup.rows
        if isinstance(stream, IterableDataset):
            stream = chain.from_iterable(DataLoader(stream, batch_size=batch_size, collate_fn=unchanged, **workers))
        for rows in map(dict, batched(enumerate(stream), size)):
            planner = setup.planner_for(list(rows.values())[:batch_size], list(rows)[:batch_size])
            window = windows_over(rows, planner).__getitems__(list(rows))
            yield window.pin_memory() if args.dataloader_pin_memory and torch.cuda.is_available() else window

    def _run_window(self, window: _Window) -> list[_RowResult]:
        trainer, processes, results = self.trainer, self.args.world_size, list[_RowResult]()
        halve = self._halves if can_redo_a_step(trainer) else None

        def in_order(step: Step) -> Iterator[Pass]:
            # All processes run equally many passes, since a sharded model or a compute_loss may hold a collective.
            own = [] if step.idle else step.passes
            if processes > 1:
                own = in_lockstep(own, np.array(gather_object([counts_by_kind(own)])), step.passes)
            # The progress bar counts the batches that the stock Trainer would have run.
            stock_batches = -(-window.size // self.args.eval_batch_size)
            for done, batch in enumerate(own):
                yield batch
                for _ in range(stock_batches * (done + 1) // len(own) - stock_batches * done // len(own)):
                    handler = trainer.callback_handler
                    trainer.control = handler.on_prediction_step(self.args, trainer.state, trainer.control)

        for outcome in run_audited(trainer, self.setup, trainer.model, window.step, in_order, self._read, halve):
            results += outcome[1] if outcome else []
        results = sorted(gather_object(results) if processes > 1 else results, key=attrgetter("number", "document"))
        return [_of_one_row(list(documents)) for _, documents in groupby(results, attrgetter("number"))]

    def _halves(self, one: Pass) -> list[Pass]:
        planner, middle = self.setup.planner, len(one.examples) // 2
        assert isinstance(planner, RowPlanner)
        return [*planner.passes_over(one.examples[:middle]), *planner.passes_over(one.examples[middle:])]

    def _read(self, one: Pass) -> list[_RowResult]:
        trainer, rules, rows = self.trainer, self.setup.rules, len(one.numbers)
        calls = calls_in(trainer, self.setup, one)
        with (
            weighted(calls, self.setup, trainer.model, one, 1.0, with_guesses=not self.loss_only),
            patch(trainer.args, **{GPU_COUNT: min(self.args.n_gpu, 1)}),
            self._generating_from_prompts(one),
        ):
            loss, predictions, labels = trainer.prediction_step(
                trainer.model, dict(one.inputs), self.loss_only, ignore_keys=self.ignore_keys
            )
        if is_sft(trainer):
            self._done.append(Pass([], 0, inputs={name: one.inputs[name] for name in one.inputs.keys() & {"labels"}}))
        if self.generates and labels is not None:
            labels = one.inputs["labels"]  # Seq2SeqTrainer has filled its copy up with the pad id
        if predictions is not None and self.preprocess is not None:
            predictions = self.preprocess(predictions, labels)
        targets = self._target_layout(one)
        per_token = rules.output in ("tokens", "targets")
        along_the_input = one.layout if not rules.task.has_choices else None
        of_outputs = targets if rules.output == "targets" else along_the_input
        inputs = one.inputs[rules.input_name] if "inputs" in self.args.include_for_metrics else None
        # As in the stock Trainer, a loss that does not add up counts once for each row of its batch.
        items = float(items_per_row(one.inputs, self.setup.reduction).sum()) if self.setup.reduction else rows
        loss, sharers = None if loss is None else float(loss), rows if self.setup.reduction == "sum" else 1
        if not items_per_row(one.inputs, self.setup.reduction or "labels").any():
            items = 0
        parts = zip(
            one.numbers,
            _split_rows(
                predictions, rows, None if self.generates else of_outputs, along_the_input, least_rank=3 - per_token
            ),
            _split_rows(labels, rows, *[of_outputs if per_token else None] * 2),
            _split_rows(inputs, rows, along_the_input, None),
            [example.document or 0 for example in one.examples] or [0] * rows,
            strict=True,
        )
        return [_RowResult(part[0], loss, sharers, items / rows, *part[1:]) for part in parts]

    def _generating_from_prompts(self, batch: Pass) -> AbstractContextManager[None]:
        """Seq2SeqTrainer would have a causal model go on from the end of each row's answer."""
        model = self.trainer.model
        if not (self.generates and self.setup.rules.task.is_causal and "labels" in batch.inputs):
            return nullcontext()

        def from_prompts(_: object, generate: Callable[..., torch.Tensor], /, **call: Any) -> torch.Tensor:
            rows = [
                {name: cell[at] for name, cell in batch.inputs.items() if name in _OF_A_PROMPT}
                for at in range(len(call["input_ids"]))
            ]
            outputs = []
            for at, row in enumerate(map(without_its_answer, rows)):
                columns = torch.as_tensor(row.get("attention_mask", [1] * len(row["input_ids"]))).nonzero()[:, 0]
                shape = call["input_ids"].shape
                own = {
                    name: cell[at : at + 1, columns]
                    for name, cell in call.items()
                    if getattr(cell, "shape", ()) == shape
                }
                own.pop("position_ids", None)
                outputs.append(generate(**{name: cell for name, cell in (call | own).items() if name != "labels"})[0])
            filler = self.setup.rules.filler(model.generation_config.pad_token_id)
            return pad_sequence(outputs, batch_first=True, padding_value=filler)

        return patch_method([model], from_prompts, "generate")

    def _target_layout(self, one: Pass) -> Layout | None:
        labels = one.inputs.get("labels", one.inputs.get("decoder_input_ids"))
        if self.setup.rules.output != "targets" or labels is None:
            return None
        if one.targets is not None:
            return one.targets
        lengths = ((labels != IGNORED).flip(1).cumsum(1) > 0).sum(1)
        return Layout.of("right", lengths.tolist(), width=labels.shape[1])

    def _joined(self, results: list[_RowResult]) -> Row:
        pad_id = self.trainer.model.generation_config.pad_token_id if self.generates else None
        fill = self.setup.rules.filler(pad_id) if self.generates else IGNORED
        losses = np.array([row.loss for row in results], dtype=np.float32)
        return {
            "predictions": _join_rows([row.predictions for row in results], fill),
            "label_ids": _join_rows([row.labels for row in results]),
            "inputs": _join_rows([row.inputs for row in results]),
            "losses": losses if "loss" in self.args.include_for_metrics else None,
        }

    def _on_device(self, array: Array) -> torch.Tensor:
        return torch.as_tensor(array, device=self.args.device)


def _of_one_row(documents: list[_RowResult]) -> _RowResult:
    """Joins the results of a packed row's documents along their tokens."""
    if len(documents) == 1:
        return documents[0]

    def end_to_end(*pieces: Array | None) -> Array | None:
        first = pieces[0]
        return first if first is None or first.ndim < 2 else np.concatenate(pieces, 1)  # type: ignore[arg-type]

    scored = [(one.loss / one.sharers, one.items) for one in documents if one.loss is not None and one.items]
    items = sum(count for _, count in scored)
    loss = sum(value * count for value, count in scored) / items if scored else documents[0].loss
    names = ("predictions", "labels", "inputs")
    parts: Row = {name: tree_map(end_to_end, *map(attrgetter(name), documents)) for name in names}
    return _RowResult(documents[0].number, loss, 1, items, **parts)


def _split_rows(
    values: object, rows: int, first: Layout | None, others: Layout | None, *, least_rank: int = 2
) -> list[object]:
    """For each row, `values` with every tensor cut to that row and keeping a first axis of 1.

    `first` is the layout of the first tensor and `others` that of the rest. It applies to tensors that fit it and
    have `least_rank` axes.
    """
    leaves, structure = tree_flatten(values)
    columns = [_split(leaf, rows, others if index else first, least_rank) for index, leaf in enumerate(leaves)]
    return [structure.unflatten([column[row] for column in columns]) for row in range(rows)]


def _split(leaf: object, rows: int, layout: Layout | None, least_rank: int) -> Sequence[Array | None]:
    if not isinstance(leaf, torch.Tensor):
        return [None] * rows
    values: torch.Tensor = torch.atleast_1d(
        leaf.detach().float() if leaf.dtype == torch.bfloat16 else leaf.detach()
    ).cpu()
    if pieces := for_each_example(values, rows, layout, least_rank):
        return [piece[None].numpy().copy() for piece in pieces]
    # It belongs to the batch as a whole, like a router's loss, and is kept once as the stock Trainer keeps it.
    return [values.numpy()] + [values[:0].numpy()] * (rows - 1)


def _join_rows(rows: Sequence[object], fill: int = IGNORED) -> object:
    return tree_map(lambda *pieces: _join(pieces, fill), *rows) if rows else None


def _join(pieces: Sequence[Array | None], fill: int) -> Array | None:
    arrays = [piece for piece in pieces if piece is not None]
    if not arrays:
        return None
    shape = (sum(map(len, arrays)), *np.max([array.shape for array in arrays], axis=0)[1:])
    joined, row = np.full(shape, fill, dtype=np.result_type(arrays[0].dtype, np.int8)), 0
    for array in arrays:
        joined[(slice(row, row + len(array)), *map(slice, array.shape[1:]))] = array
        row += len(array)
    return joined
