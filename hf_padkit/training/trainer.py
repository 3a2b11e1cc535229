"""A Trainer that takes the same steps as the stock one, without the padding and with the exact gradient."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import DataCollator, DataCollatorWithPadding, Trainer, default_data_collator
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_padkit.collator.unified import UnifiedCollator, collation_of, collator_for
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.models.introspection import input_name_of, takes
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.patching import patch
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.fields import INPUT_NAMES, Row, Rows
from hf_padkit.rows.shapes import usual_columns
from hf_padkit.rows.tables import holds_columns, is_a_table, listed_rows
from hf_padkit.training.collated_rows import regrouped
from hf_padkit.training.engines import allow_wrapping
from hf_padkit.training.evaluation import Evaluation, what_is_read
from hf_padkit.training.loading.loaders import EvaluationLoader, IndexedLoader, Step, StreamLoader, TrainingLoader
from hf_padkit.training.loading.ordering import OrderMark, groups_by_length, training_loader
from hf_padkit.training.overrides import (
    is_sft,
    leaves_evaluation_to_another,
    leaves_loading_to_another,
    method_that_needs_stock_steps,
    overrides_of,
    refuse_unfit_class,
)
from hf_padkit.training.run_plan import Setup
from hf_padkit.training.setup import check_rows, refuse_what_cannot_work, set_up
from hf_padkit.training.stepping import Slot, Throughput, run_step

_MixesInto = Trainer if TYPE_CHECKING else object


class PadkitTrainerMixin(_MixesInto):  # type: ignore[misc, valid-type]
    """Gives any Trainer exact steps without padding. Put it first among the base classes.

    Args:
        *arguments, **options: Those of the Trainer that it is mixed into.
        max_batch_tokens: The most positions in one pass, padding included. By default what is fastest on the
            device, and never more than a stock batch of the same step could hold.
        batch_sampler: Any sampler of batches, in place of Trainer's own order.
        padding_free: "auto" joins examples into one row where that is exact and fast. True insists, False pads.
        share_prefixes: "auto" computes once what rows begin with, where that changes nothing. True insists, or raises.
        columns: For raw rows, your own name for each usual column, as in `{"prompt": "q", "completion": "a"}`.
        train_on: Which of the assistant's turns in a raw chat get labels: "all" or "last".
        max_length, truncation: For the default collator: the most tokens that a row may have, and whether to cut it.

    Raises:
        PadkitError: For a trainer that forms the model's batches itself, tensor or context parallelism, or a bad row.

    Example:
        >>> class MyTrainer(PadkitTrainerMixin, transformers.Seq2SeqTrainer): ...
        >>> MyTrainer(model, transformers.Seq2SeqTrainingArguments("run"), max_batch_tokens=512).max_batch_tokens
        512
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        refuse_unfit_class(cls, PadkitTrainerMixin)

    def __init__(
        self,
        *arguments: object,
        max_batch_tokens: int | None = None,
        batch_sampler: object = None,
        padding_free: bool | Literal["auto"] = "auto",
        share_prefixes: bool | Literal["auto"] = "auto",
        columns: Mapping[str, str] | None = None,
        train_on: Literal["all", "last"] = "all",
        max_length: int | None = None,
        truncation: bool = False,
        **options: object,
    ) -> None:
        for name, value in {"padding_free": padding_free, "share_prefixes": share_prefixes}.items():
            if value not in ("auto", True, False):
                raise PadkitError(f'{name} is {value!r}. Use "auto", True or False.')
        if max_batch_tokens is not None:
            require_whole_number("max_batch_tokens", max_batch_tokens, least=1)
        self.max_batch_tokens, self.batch_sampler, self._flat_rows = max_batch_tokens, batch_sampler, padding_free
        self.share_prefixes = share_prefixes
        if not is_sft(self):
            self.padding_free = padding_free
        super().__init__(*arguments, **options)
        refuse_what_cannot_work(self)
        reading = {"columns": columns, "train_on": train_on, "max_length": max_length, "truncation": truncation}
        self.data_collator = self._collator_for_the_model([*arguments, *options.values()], reading)
        self.most_positions: int | None = None
        """Once a pass has run out of memory, this is the budget."""
        self.train_dataset: Rows = self._as_rows(self.train_dataset)
        self.eval_dataset: Rows = self._as_sets(self.eval_dataset)
        self._training_setup: Setup | None = None
        self._throughput, self._order_mark, self._runs_steps = Throughput(), OrderMark(), False
        self._explained: Setup | None = None
        self._said: set[str] = set()
        self.proxy_models: dict[nn.Module, nn.Module] = {}
        self.add_callback(self._throughput)
        self.add_callback(self._order_mark)

    @property
    def flat_rows(self) -> bool | Literal["auto"]:
        """The mixin's `padding_free`. SFTTrainer has an attribute of that name for its own option."""
        return self._flat_rows if is_sft(self) else self.padding_free

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            warnings.warn(message, PadkitWarning, stacklevel=3)

    def train(self, *arguments: object, **options: object) -> TrainOutput:
        training_step, get_train_dataloader = self.training_step, self.get_train_dataloader
        obstacle, own_step = method_that_needs_stock_steps(self), bool(overrides_of(self, "training_step"))

        def loader_of_steps() -> DataLoader[object]:
            loader = get_train_dataloader()
            steps = loader.steps if isinstance(loader, TrainingLoader) and not obstacle else None
            self._runs_steps, self._order_mark.steps_per_epoch = steps is not None, None
            if isinstance(loader, IndexedLoader) and groups_by_length(self):
                self._order_mark.steps_per_epoch = -(-len(loader) // self.args.gradient_accumulation_steps)
            if steps is None:
                self.warn_once(
                    f"{type(self).__name__} has its own {obstacle or 'training loader'}, so its batches run as under "
                    "the stock Trainer: padkit does not regroup them."
                )
            self._check_evaluation_rows()
            return steps() if steps else loader

        def run_slot(model: nn.Module, inputs: object, num_items_in_batch: object = None) -> object:
            if not isinstance(inputs, Slot):
                return training_step(model, inputs, num_items_in_batch)
            assert self._training_setup is not None
            setup = self._training_setup
            step = regrouped(self, setup, inputs.step)
            if setup is not self._explained and step.passes:  # a stream's first rows have decided by now
                self._log_savings(setup)
            return run_step(self, training_step, setup, self._throughput, model, step, own_step=own_step)

        allow_wrapping(self)
        # Set on the instance, so that every method in the class hierarchy is given real batches.
        with patch(self, training_step=run_slot, get_train_dataloader=loader_of_steps):
            return super().train(*arguments, **options)

    def evaluate(self, eval_dataset: Rows = None, *arguments: object, **options: object) -> dict[str, float]:
        return super().evaluate(self._as_sets(eval_dataset), *arguments, **options)  # type: ignore[no-any-return]

    def get_train_dataloader(self) -> DataLoader[object]:
        """The stock batches, padded. `train` regroups the same rows."""
        self._training_setup = None
        if leaves_loading_to_another(self, "get_train_dataloader"):
            if self.batch_sampler is not None:
                raise PadkitError(f"{type(self).__name__} makes its own training loader. Leave out batch_sampler.")
            return super().get_train_dataloader()  # type: ignore[no-any-return]
        if self.train_dataset is None:
            raise PadkitError("There is nothing to train on. Pass train_dataset.")
        self._training_setup = set_up(self, self.train_dataset, training=True)
        return training_loader(self, self._training_setup)

    def get_resumed_dataloader(self, dataloader: Rows, num_batches: int) -> object:
        if not isinstance(dataloader, StreamLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skip(num_batches)
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Step], num_batches: int, device: torch.device) -> object:
        self._throughput.start_step()
        if not self._runs_steps:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        slots, step = next(((at, step) for at, step in enumerate(epoch_iterator, 1) if step.passes), (0, None))
        # Older Trainers ask for too many at the end of a resumed epoch. Workers may hand over empty slots out of turn.
        slots = min(slots, num_batches) if getattr(self.args, "dataloader_in_order", True) else num_batches
        steps = [] if step is None else [*[Step()] * (slots - 1), step]
        return [Slot(step, getattr(self.model, "main_input_name", "input_ids")) for step in steps], None

    def get_eval_dataloader(self, eval_dataset: Rows = None) -> DataLoader[object]:
        if leaves_evaluation_to_another(self, "get_eval_dataloader"):
            return super().get_eval_dataloader(eval_dataset)  # type: ignore[no-any-return]
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self._evaluation_loader(self.eval_dataset if dataset is None else dataset)

    def get_test_dataloader(self, test_dataset: Rows) -> DataLoader[object]:
        if leaves_evaluation_to_another(self, "get_test_dataloader"):
            return super().get_test_dataloader(test_dataset)  # type: ignore[no-any-return]
        return self._evaluation_loader(test_dataset)

    def evaluation_loop(
        self,
        dataloader: Rows,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        # Over no batches, the stock loop just readies the model: device, precision, wrappers and eval mode.
        readied = super().evaluation_loop([], description, True, ignore_keys, metric_key_prefix)
        self.callback_handler.eval_dataloader = dataloader
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        asked = {"loss_only": loss_only, "returns_rows": description == "Prediction"}
        setup = set_up(self, dataloader.dataset, training=False, reads=what_is_read(self, **asked))
        output = Evaluation(self, setup, ignore_keys=ignore_keys, **asked).run(metric_key_prefix)
        output.metrics.update(readied.metrics)
        return output

    def log(self, logs: dict[str, float], *arguments: object, **options: object) -> None:
        if "loss" in logs:
            logs.update(self._throughput.since_last_log())
        elif "train_loss" in logs:
            logs.update(self._throughput.of_whole_run())
        super().log(logs, *arguments, **options)

    def _log_savings(self, setup: Setup) -> None:
        """It shows at Transformers' default verbosity, since nobody would look for what they do not know is off."""
        self._explained = setup
        if self.args.should_log and self.args.get_process_log_level() <= logging.WARNING:
            logging.getLogger("hf_padkit").warning("padkit: %s", setup.explanation().in_one_line())

    def _evaluation_loader(self, rows: Rows) -> EvaluationLoader:
        if rows is None:
            raise PadkitError("There is nothing to evaluate. Pass eval_dataset.")
        loader = EvaluationLoader(
            self._as_rows(rows), batch_size=self.args.eval_batch_size, collate_fn=self.data_collator
        )
        loader.total_batch_size = self.args.eval_batch_size * self.args.world_size
        return loader

    def _check_evaluation_rows(self) -> None:
        own_loader = overrides_of(self, "get_eval_dataloader") or leaves_evaluation_to_another(self, "evaluation_loop")
        if self._training_setup is None or own_loader:
            return
        sets = {"eval_dataset": self.eval_dataset}
        if isinstance(self.eval_dataset, dict):
            sets = {f"eval_dataset[{name!r}]": rows for name, rows in self.eval_dataset.items()}
        scheduled = self.args.eval_strategy != "no" or self.args.eval_on_start
        for name, rows in sets.items():
            check_rows(self, self._training_setup, rows, name, surely_read=scheduled)

    def _as_rows(self, data: Rows) -> Rows:
        columns = getattr(collation_of(self.data_collator), "columns", None)
        return listed_rows(data) if is_a_table(data, usual_columns(columns)) else data

    def _as_sets(self, data: Rows) -> Rows:
        """For evaluation, a dict may also name several sets."""
        data = self._as_rows(data)
        tables = isinstance(data, dict) and any(map(holds_columns, data.values()))
        return {name: self._as_rows(rows) for name, rows in data.items()} if tables else data

    def _collator_for_the_model(self, given: list[object], reading: Row) -> DataCollator:
        collator = self.data_collator
        is_default = collator is default_data_collator or type(collator) is DataCollatorWithPadding
        reads_sequences = (name := input_name_of(self.model)) in INPUT_NAMES and takes(self.model, name)
        if is_default and reads_sequences and not any(value is collator for value in given):
            collator = UnifiedCollator(self.processing_class, **reading)
        elif asked := [name for name, value in reading.items() if value and value != "all"]:
            raise PadkitError(
                f"{asked[0]}= sets up the default collator, but {type(collator).__name__} reads the rows here. Pass "
                "it to UnifiedCollator or to encode instead."
            )
        if (collation := collation_of(collator)) is None or collation.rules:
            return collator
        # padkit's own loaders never call it. Another's workers might, and they cannot run the model.
        return collator_for(self.model, collator, deferred=not self.args.dataloader_num_workers)


class PadkitTrainer(PadkitTrainerMixin, Trainer):  # type: ignore[misc]
    """Takes the steps of `Trainer`, without the padding and with the gradient of one unpadded batch.

    It takes the arguments of `Trainer` and of `PadkitTrainerMixin`, and raises what the mixin raises.

    Example:
        >>> rows = [{"prompt": "2 + 2 =", "completion": " 4"}, {"prompt": "Hi", "completion": " there"}]
        >>> args = transformers.TrainingArguments("run", use_cpu=True, report_to=[])
        >>> trainer = PadkitTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
        >>> trainer.predict(rows).predictions.shape
        (2, 6, 50257)
    """


class FirstStep(NamedTuple):
    rules: ModelRules
    passes: Sequence[Pass]
    run: Callable[[], torch.Tensor]
    """It leaves the step's gradient in the model."""


def first_step_of(trainer: Trainer) -> FirstStep | None:
    """Plans the step that `train` would begin with. It is None for a Trainer that takes stock steps."""
    if not isinstance(trainer, PadkitTrainerMixin) or method_that_needs_stock_steps(trainer):
        return None
    loader, setup = trainer.get_train_dataloader(), trainer._training_setup
    if not isinstance(loader, TrainingLoader) or loader.steps is None or setup is None:
        return None
    step = regrouped(trainer, setup, next((one for one in loader.steps() if one.passes), Step()))
    own_step = bool(overrides_of(trainer, "training_step"))
    run = partial(run_step, trainer, trainer.training_step, setup, Throughput(), trainer.model, step, own_step=own_step)
    return FirstStep(setup.rules, step.passes, run)
