"""A Trainer that takes the same steps as the stock one, without the padding and with the exact gradient."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Literal

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import DataCollator, DataCollatorWithPadding, Trainer, default_data_collator
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_padkit.collate.collator import UnifiedCollator, collation_of, collator_for
from hf_padkit.errors import PadkitError
from hf_padkit.models.anatomy import input_name_of, takes
from hf_padkit.models.restoring import overriding
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.fields import INPUT_NAMES
from hf_padkit.training.evaluation import Evaluation
from hf_padkit.training.loaders import EvaluationLoader, Rows, Step, StreamLoader
from hf_padkit.training.ordering import training_loader
from hf_padkit.training.setup import Setup, refuse_what_cannot_work, set_up
from hf_padkit.training.stepping import Slot, Throughput, run_step

_MixesInto = Trainer if TYPE_CHECKING else object


class PadkitTrainerMixin(_MixesInto):  # type: ignore[misc, valid-type]
    """Put it first: `class MyTrainer(PadkitTrainerMixin, Seq2SeqTrainer)`.

    Args:
        max_batch_tokens: The most positions in one pass, padding included. By default what is fastest on the
            device, and never more than a stock batch of the same step could hold.
        batch_sampler: object sampler of batches, in place of Trainer's own order.
        padding_free: "auto" joins examples into one row where that is exact and fast. True insists, False pads.
    """

    def __init__(
        self,
        *arguments: object,
        max_batch_tokens: int | None = None,
        batch_sampler: object = None,
        padding_free: bool | Literal["auto"] = "auto",
        **options: object,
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

    def train(self, *arguments: object, **options: object) -> TrainOutput:
        training_step = self.training_step

        def run_slot(model: nn.Module, inputs: object, num_items_in_batch: object = None) -> object:
            if not isinstance(inputs, Slot):
                return training_step(model, inputs, num_items_in_batch)
            assert self._training_setup is not None
            return run_step(self, training_step, self._training_setup, self._throughput, model, inputs.step)

        # Set on the instance, so that every `training_step` in the class hierarchy is given real batches.
        with overriding(self, training_step=run_slot):
            return super().train(*arguments, **options)

    def get_train_dataloader(self) -> DataLoader[object]:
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
        items = list(islice(epoch_iterator, num_batches))
        if items and not isinstance(items[0], Step):  # a subclass has put its own loader in place
            return super().get_batch_samples(iter(items), num_batches, device)
        return [Slot(step, getattr(self.model, "main_input_name", "input_ids")) for step in items], None

    def get_eval_dataloader(self, eval_dataset: Rows = None) -> DataLoader[object]:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if dataset is None else dataset)

    def get_test_dataloader(self, test_dataset: Rows) -> DataLoader[object]:
        if test_dataset is None:
            raise PadkitError("There is nothing to evaluate. Pass eval_dataset.")
        return EvaluationLoader(test_dataset, batch_size=self.args.eval_batch_size, collate_fn=self.data_collator)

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
        output = Evaluation(
            self,
            set_up(self, dataloader.dataset, training=False),
            loss_only=self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only,
            ignore_keys=ignore_keys,
            returns_rows=description == "Prediction",
        ).run(metric_key_prefix)
        output.metrics.update(readied.metrics)
        return output

    def log(self, logs: dict[str, float], *arguments: object, **options: object) -> None:
        if "loss" in logs:
            logs.update(self._throughput.since_last_log())
        elif "train_loss" in logs:
            logs.update(self._throughput.of_whole_run())
        super().log(logs, *arguments, **options)

    def _collator_for_the_model(self, given: list[object]) -> DataCollator:
        collator = self.data_collator
        is_default = collator is default_data_collator or type(collator) is DataCollatorWithPadding
        reads_sequences = (name := input_name_of(self.model)) in INPUT_NAMES and takes(self.model, name)
        if is_default and reads_sequences and not any(value is collator for value in given):
            collator = UnifiedCollator(self.processing_class)
        if collation_of(collator) is None:
            return collator
        # padkit's own loaders never call it. Another's workers might, and they cannot run the model.
        return collator_for(self.model, collator, deferred=not self.args.dataloader_num_workers)


class PadkitTrainer(PadkitTrainerMixin, Trainer):  # type: ignore[misc]
    """`Trainer` with `PadkitTrainerMixin`, which describes the three added arguments."""
