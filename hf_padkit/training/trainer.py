"""A Trainer that takes the same steps as the stock one, without the padding and with the exact gradient."""

from collections.abc import Iterator
from copy import copy
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import DataCollatorWithPadding, Trainer, default_data_collator

from hf_padkit.collate.collator import UnifiedCollator, collation_of
from hf_padkit.errors import PadkitError
from hf_padkit.models.anatomy import input_name_of, takes
from hf_padkit.models.restoring import overriding
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.fields import INPUT_NAMES
from hf_padkit.training.evaluation import Evaluation
from hf_padkit.training.loaders import EvaluationLoader, Step, StreamLoader
from hf_padkit.training.ordering import training_loader
from hf_padkit.training.setup import Setup, refuse_what_cannot_work, set_up
from hf_padkit.training.stepping import Slot, run_step
from hf_padkit.training.throughput import Throughput

_MixesInto = Trainer if TYPE_CHECKING else object


class PadkitTrainerMixin(_MixesInto):  # type: ignore[misc, valid-type]
    """Put it first: `class MyTrainer(PadkitTrainerMixin, Seq2SeqTrainer)`.

    Args:
        max_batch_tokens: The most positions in one pass, padding included. By default what is fastest on the
            device, and never more than a stock batch of the same step could hold.
        batch_sampler: Any sampler of batches, in place of Trainer's own order.
        padding_free: "auto" joins examples into one row where that is exact and fast. True insists, False pads.
    """

    def __init__(
        self,
        *arguments: Any,
        max_batch_tokens: int | None = None,
        batch_sampler: Any = None,
        padding_free: bool | Literal["auto"] = "auto",
        **options: Any,
    ) -> None:
        if padding_free not in ("auto", True, False):
            raise PadkitError(f'padding_free is {padding_free!r}. Use "auto", True or False.')
        if max_batch_tokens is not None:
            require_whole_number("max_batch_tokens", max_batch_tokens, least=1)
        self.max_batch_tokens, self.batch_sampler, self.padding_free = max_batch_tokens, batch_sampler, padding_free
        super().__init__(*arguments, **options)
        refuse_what_cannot_work(self)
        self.data_collator = self._collator_for_the_model([*arguments, *options.values()])
        self._training_setup: Setup | None = None
        self._throughput = Throughput()
        self.add_callback(self._throughput)

    def train(self, *arguments: Any, **options: Any) -> Any:
        training_step = self.training_step

        def run_slot(model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
            if not isinstance(inputs, Slot):
                return training_step(model, inputs, num_items_in_batch)
            assert self._training_setup is not None
            return run_step(self, training_step, self._training_setup, self._throughput, model, inputs.step)

        # Set on the instance, so that every `training_step` in the class hierarchy is given real batches.
        with overriding(self, training_step=run_slot):
            return super().train(*arguments, **options)

    def get_train_dataloader(self) -> DataLoader[Any]:
        if self.train_dataset is None:
            raise PadkitError("There is nothing to train on. Pass train_dataset.")
        self._training_setup = set_up(self, self.train_dataset, training=True)
        return training_loader(self, self._training_setup)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, StreamLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skip(num_batches)
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        self._throughput.start_step()
        items = list(islice(epoch_iterator, num_batches))
        if items and not isinstance(items[0], Step):  # a subclass has put its own loader in place
            return super().get_batch_samples(iter(items), num_batches, device)
        return [Slot(step, getattr(self.model, "main_input_name", "input_ids")) for step in items], None

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if dataset is None else dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        if test_dataset is None:
            raise PadkitError("There is nothing to evaluate. Pass eval_dataset.")
        return EvaluationLoader(test_dataset, batch_size=self.args.eval_batch_size, collate_fn=self.data_collator)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        # Over no batches, the stock loop just readies the model: device, precision, wrappers and eval mode.
        readied = super().evaluation_loop([], description, True, ignore_keys, metric_key_prefix)
        self.callback_handler.eval_dataloader = dataloader
        output = Evaluation(
            self,
            set_up(self, dataloader.dataset, training=False),
            loss_only=self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only,
            ignore_keys=ignore_keys,
            returns_rows=description == "Prediction",
        ).run(metric_key_prefix)
        output.metrics.update(readied.metrics)
        return output

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        if "loss" in logs:
            logs.update(self._throughput.since_last_log())
        elif "train_loss" in logs:
            logs.update(self._throughput.of_whole_run())
        super().log(logs, *arguments, **options)

    def _collator_for_the_model(self, given: list[Any]) -> Any:
        collator = self.data_collator
        if (collation := collation_of(collator)) is not None:
            if collation.rules is None:
                collator = copy(collator)
                collator._collation = collator._collation.bound_to(self.model)
            return collator
        is_default = collator is default_data_collator or type(collator) is DataCollatorWithPadding
        reads_sequences = (name := input_name_of(self.model)) in INPUT_NAMES and takes(self.model, name)
        if is_default and reads_sequences and not any(value is collator for value in given):
            return UnifiedCollator(self.processing_class, model=self.model)
        return collator


class PadkitTrainer(PadkitTrainerMixin, Trainer):  # type: ignore[misc]
    """`Trainer` with `PadkitTrainerMixin`, which describes the three added arguments."""
