"""Every architecture through every entry point that applies, on pretend CUDA, where no index may be out of bounds.

The oracle is each example alone on the same device. A few pairs run by default, and `.ci/release` runs them all.
"""

import math
import warnings
from functools import partial

import pytest
import torch

from hf_padkit import (
    PadkitError,
    PadkitTrainer,
    UnifiedCollator,
    choose,
    explain,
    generate,
    left_pad,
    predict,
    score,
    unpad,
)
from tests.support import pretend_cuda
from tests.support.training import numeral_tokenizer, steps_of
from tests.support.vision import FAMILIES, alone, image_rows, loss_of_the_rows, tiny_vlm
from tests.support.zoo import CONFIGS, tiny_model, token_rows

pytestmark = pytest.mark.pretend_cuda
BY_DEFAULT = {("lfm2", "causal_lm"), ("roberta", "seq_cls"), ("m2m_100", "seq2seq")}
PAIRS = [
    pytest.param(name, head, marks=[pytest.mark.slow] * ((name, head) not in BY_DEFAULT))
    for head in ("causal_lm", "masked_lm", "seq_cls", "seq2seq")
    for name in CONFIGS[head]
]
GREEDY = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1}
assert_close = partial(torch.testing.assert_close, atol=1e-3, rtol=0, check_device=False)


class Subject:
    """A model on the device, rows of uneven lengths of which two begin alike, and their logits alone."""

    def __init__(self, name, head, folder):
        self.model, self.head, self.folder = tiny_model(name, head).to("cuda"), head, folder
        config = self.model.config
        self.has_a_decoder = head == "seq2seq" and config.is_encoder_decoder
        if self.has_a_decoder and getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = config.pad_token_id = 0  # as a checkpoint has them, to shift labels with
        end = config.get_text_config().eos_token_id if config.is_encoder_decoder and head == "seq_cls" else None
        stem, *ends = token_rows([20, 3, 6, 5], seed=1)
        self.ids = [stem + ends[0], ends[2], stem + ends[1]]
        self.ids = self.ids if end is None else [[*ids, end] for ids in self.ids]
        target = {"decoder_input_ids": [11, 12, 13]} if self.has_a_decoder else {}
        self.rows = [{"input_ids": ids} | target for ids in self.ids]
        self.alone = [self.logits(self.single(row))[0] for row in self.rows]

    def single(self, row):
        row = row | {"attention_mask": [1] * len(row["input_ids"])}
        return {name: torch.tensor([value], device="cuda") for name, value in row.items()}

    @torch.no_grad()
    def logits(self, batch):
        batch = {name: value.to("cuda") if torch.is_tensor(value) else value for name, value in batch.items()}
        return self.model(**batch).logits

    def assert_batch_is_as_alone(self, batch):
        logits = self.logits({name: value for name, value in batch.items() if name != "labels"})
        if self.head == "seq_cls" or self.has_a_decoder:
            assert_close(logits, torch.stack(self.alone))
        else:
            real = batch["attention_mask"].bool() if "attention_mask" in batch else 0  # a flat row has no mask
            assert_close(logits[real], torch.cat(self.alone))

    def labelled(self):
        if self.head == "seq_cls":
            return [{"input_ids": ids, "labels": number % 2} for number, ids in enumerate(self.ids)]
        return [{"input_ids": ids, "labels": ids[-4:] if self.has_a_decoder else ids} for ids in self.ids]

    @torch.no_grad()
    def logprobs_alone(self, context, answer):
        if self.has_a_decoder:
            inputs = self.single({"input_ids": context, "labels": answer})
            if shift := getattr(self.model, "prepare_decoder_input_ids_from_labels", None):
                inputs["decoder_input_ids"] = shift(inputs["labels"])  # FSMT's `forward` would shift the source
            logits = self.model(**inputs).logits[0]
        else:
            logits = self.logits(self.single({"input_ids": context + answer}))[0, len(context) - 1 : -1]
        return logits.log_softmax(-1)[range(len(answer)), answer].cpu()


def try_predict(subject):
    assert_close(predict(subject.model, None, subject.rows), subject.alone)


def try_score(subject):
    pairs = [(ids[:-2], ids[-2:]) for ids in subject.ids]
    results = score(subject.model, None, pairs)
    assert_close([result.token_logprobs for result in results], [subject.logprobs_alone(*pair) for pair in pairs])


def try_choose(subject):
    prompts, choices = subject.ids[:2], [[14], [15, 16]]
    expected = [[subject.logprobs_alone(prompt, choice).sum() for choice in choices] for prompt in prompts]
    results = choose(subject.model, numeral_tokenizer(), prompts, [" 14", " 15 16"])
    assert_close([torch.as_tensor(result.logprobs).float() for result in results], list(map(torch.stack, expected)))


def try_generate(subject, **options):
    try:
        outputs = [subject.model.generate(**subject.single({"input_ids": ids}), **GREEDY) for ids in subject.ids]
    except Exception:
        return  # the model table marks these as "fails alone"
    starts = [1 if subject.has_a_decoder else len(ids) for ids in subject.ids]
    results = generate(subject.model, None, subject.ids, **GREEDY, **options)
    expected = [output[0, start:].tolist() for output, start in zip(outputs, starts, strict=True)]
    assert [result.token_ids for result in results] == expected


def try_bitwise_generate(subject):
    try_generate(subject, bitwise=True)


def try_left_pad(subject):
    subject.assert_batch_is_as_alone(left_pad(None, subject.rows, model=subject.model))


def try_the_collator(subject, **options):
    rows = subject.rows if subject.has_a_decoder else subject.labelled()  # labels keep it from masking tokens
    subject.assert_batch_is_as_alone(UnifiedCollator(None, model=subject.model, **options)(rows))


def try_a_flat_row(subject):
    try_the_collator(subject, padding_free=True)


def try_unpad(subject):
    lengths = torch.tensor([len(ids) for ids in subject.ids])
    mask = torch.arange(lengths.max()) < lengths[:, None]
    pad = getattr(subject.model.config.get_text_config(), "pad_token_id", None) or 0
    ids = torch.full(mask.shape, pad).masked_scatter(
        mask, torch.tensor([token for row in subject.ids for token in row])
    )
    batch = {"input_ids": ids, "attention_mask": mask.long()}
    if subject.has_a_decoder:
        batch["decoder_input_ids"] = torch.tensor([row["decoder_input_ids"] for row in subject.rows])
    with unpad(subject.model):
        subject.assert_batch_is_as_alone(batch)


def try_explain(subject):
    assert all(saving.reason for saving in explain(subject.model).values())


def try_a_training_step(subject):
    """The zoo's models have dropout, so the values of a step are left to tests/training."""
    args = pretend_cuda.training_arguments(subject.model, subject.folder)
    gradient = steps_of(PadkitTrainer(subject.model, args, train_dataset=subject.labelled()))
    assert 0 < gradient.norm() < math.inf


FOR_LANGUAGE_MODELS = [try_score, try_choose, try_generate, try_bitwise_generate]
FOR_ALL = [try_predict, try_left_pad, try_the_collator, try_a_flat_row, try_unpad, try_explain, try_a_training_step]
# A layout that the caller has named may be unsafe for a model. The model table holds each refusal to its cause.
MAY_REFUSE = [try_left_pad, try_the_collator, try_a_flat_row, try_unpad]


@pytest.mark.parametrize(("name", "head"), PAIRS)
def test_every_entry_point(name, head, tmp_path):
    warnings.simplefilter("ignore")
    subject, errors = Subject(name, head, tmp_path), []
    generates = head in ("causal_lm", "seq2seq") and name != "xlm"  # which loads as a causal LM, and is a masked one
    # Perceiver gives 2,048 logits whatever the input, so it takes neither these rows' labels nor their mask.
    for_all = [try_predict, try_explain] if (name, head) == ("perceiver", "masked_lm") else FOR_ALL
    for attempt in FOR_LANGUAGE_MODELS * generates + for_all:
        try:
            attempt(subject)
        except Exception as error:
            if not (isinstance(error, PadkitError) and attempt in MAY_REFUSE):
                errors.append(error)
    if errors:
        raise ExceptionGroup(f"{name} as {head}", errors)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_entry_point_with_images(family, tmp_path):
    warnings.simplefilter("ignore")
    (model, processor), rows = tiny_vlm(family), image_rows(family, counts=(1, 0, 2))
    with torch.no_grad():
        logits = [model(**alone(processor, row)).logits[0] for row in rows]
        loss = loss_of_the_rows(model, processor, rows)
        prompts = [alone(processor, row, as_prompt=True) for row in rows]
        tokens = [model.generate(**prompt, **GREEDY)[0, prompt["input_ids"].shape[1] :].tolist() for prompt in prompts]
    model.to("cuda")
    assert_close(predict(model, processor, rows), logits)
    logprobs = torch.cat([result.token_logprobs for result in score(model, processor, rows)])
    assert_close(-logprobs.mean(), loss)
    assert [result.token_ids for result in generate(model, processor, rows, **GREEDY)] == tokens
    if family != "mllama":  # whose rows would see the padding of each other's images, so that the collator refuses
        assert_close(model(**UnifiedCollator(processor, model=model)(rows).to("cuda")).loss, loss)
    args = pretend_cuda.training_arguments(model, tmp_path)
    assert 0 < steps_of(PadkitTrainer(model, args, train_dataset=rows, processing_class=processor)).norm() < math.inf
