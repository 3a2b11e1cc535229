"""Each document of a packed row gets what it gets alone, in every entry point."""

from copy import deepcopy
from itertools import accumulate, chain

import pytest
import torch
from transformers import DataCollatorWithFlattening, Trainer

from hf_padkit import PadkitError, PadkitTrainer, UnifiedCollator, generate, predict, score, unpad
from tests.support.training import arguments, gradient_of, loss_of_one_batch, relative_error, steps_of
from tests.support.zoo import tiny_model, token_rows

PACKS = [token_rows([4, 3, 9]), token_rows([11], seed=1), token_rows([2, 1, 6, 5], seed=2), token_rows([7, 7], seed=3)]
MARKS = {
    "position_ids": lambda sizes: [place for size in sizes for place in range(size)],
    "seq_lengths": list,
    "cu_seq_lens": lambda sizes: [0, *accumulate(sizes)],
    "seq_idx": lambda sizes: [number for number, size in enumerate(sizes) for _ in range(size)],
}
MODELS = pytest.mark.parametrize("name", ["llama", "mamba", pytest.param("lfm2", marks=pytest.mark.newest)])


def packed(documents, mark="position_ids"):
    ids = list(chain(*documents))
    return {"input_ids": ids, "labels": ids, mark: MARKS[mark]([len(one) for one in documents])}


def logits_alone(model, documents):
    return torch.cat([model(torch.tensor([ids])).logits[0] for ids in documents])


def loss_alone(model, packs):
    return loss_of_one_batch(model, [{"input_ids": ids, "labels": ids} for pack in packs for ids in pack if ids[1:]])


def gradient_alone(model, packs):
    loss_alone(model := deepcopy(model), packs).backward()
    return gradient_of(model)


@MODELS
@pytest.mark.parametrize("mark", MARKS)
def test_predict_and_score_keep_one_result_for_each_row(name, mark):
    model, rows = tiny_model(name), [packed(pack, mark) for pack in PACKS]
    torch.testing.assert_close(predict(model, None, rows), [logits_alone(model, p) for p in PACKS], atol=2e-4, rtol=0)
    for result, pack in zip(score(model, None, rows), PACKS, strict=True):
        assert result.token_ids == [token for ids in pack for token in ids[1:]]
        assert -result.token_logprobs.mean().item() == pytest.approx(loss_alone(model, [pack]).item(), rel=1e-4)


@MODELS
@pytest.mark.parametrize(
    ("mark", "kind"), [("seq_lengths", PadkitTrainer), pytest.param("position_ids", Trainer, marks=pytest.mark.newest)]
)
def test_a_step_holds_the_stock_rows_and_each_document_alone(name, mark, kind, tmp_path):
    model, rows = tiny_model(name), [packed(pack, mark) for pack in PACKS]
    expected = torch.cat([gradient_alone(model, PACKS[:2]), gradient_alone(model, PACKS[2:])])
    args = arguments(tmp_path, gradient_accumulation_steps=1, remove_unused_columns=kind is PadkitTrainer)
    trainer = kind(model, args, UnifiedCollator(None, model=model), rows)
    assert relative_error(steps_of(trainer), expected) < 1e-4


def test_the_trainers_predictions_have_a_row_for_each_packed_row(tmp_path):
    model = tiny_model("llama")
    output = PadkitTrainer(model, arguments(tmp_path), max_batch_tokens=16).predict(list(map(packed, PACKS)))
    assert output.metrics["test_loss"] == pytest.approx(loss_alone(model, PACKS).item(), rel=1e-4)
    for logits, pack in zip(output.predictions, PACKS, strict=True):
        expected = logits_alone(model, pack)
        torch.testing.assert_close(torch.tensor(logits[: len(expected)]), expected, atol=2e-4, rtol=0)


def test_a_padding_free_collator_puts_all_documents_in_one_row():
    model = tiny_model("llama", attention="padkit")
    batch = UnifiedCollator(None, model=model, padding_free=True)([packed(pack, "seq_lengths") for pack in PACKS])
    torch.testing.assert_close(model(**batch).loss, loss_alone(model, PACKS))


def test_only_each_document_must_fit_a_position_table_and_padding_is_no_document():
    model, row = tiny_model("gpt2", n_positions=14), packed(PACKS[0])
    row = {name: [0, 0, *cell, 0] for name, cell in row.items()} | {"attention_mask": [0, 0, *[1] * 16, 0]}
    torch.testing.assert_close(predict(model, None, [row])[0], logits_alone(model, PACKS[0]), atol=2e-4, rtol=0)


@MODELS
@pytest.mark.parametrize("way", ["padded", "flattened", "embeddings"])
def test_unpad(name, way):
    model, rows = tiny_model(name).train(), list(map(packed, PACKS))
    logits, gradient = logits_alone(model, chain(*PACKS)), gradient_alone(model, PACKS)
    pad = torch.nn.utils.rnn.pad_sequence
    batch = {name: pad([torch.tensor(row[name]) for row in rows], True, -100 * (name == "labels")) for name in rows[0]}
    batch["attention_mask"] = real = batch["input_ids"] > 0
    if way == "flattened":
        collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
        batch, real = collator([{"input_ids": ids} for ids in chain(*PACKS)]), 0
    if way == "embeddings":
        batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    with unpad(model):
        output = model(**batch)
    output.loss.backward()
    torch.testing.assert_close(output.logits[real], logits, atol=2e-4, rtol=0)
    assert relative_error(gradient_of(model), gradient) < 1e-4


def test_what_gives_one_result_for_a_row_refuses():
    row, classifier = packed(PACKS[0]) | {"labels": 1}, tiny_model("bert", "seq_cls")
    with pytest.raises(PadkitError, match="Row 0 packs 3 documents, but a classifier"):
        predict(classifier, None, [row])
    with pytest.raises(PadkitError, match="Input 0 packs several documents, which pooling"):
        predict(tiny_model("llama"), None, [row], pooling="mean")
    with pytest.raises(PadkitError, match="a prompt is one text"):
        generate(tiny_model("llama"), None, [row])
    with pytest.raises(PadkitError, match="reads each row as one example"), unpad(classifier):
        classifier(**{name: torch.tensor([row[name]]) for name in ("input_ids", "position_ids")})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"seq_lengths": [4, 3]}, "Row 1: `seq_lengths` is .4, 3., which does not divide its 16 tokens"),
        ({"seq_lengths": [8, 8]}, "Row 1: `seq_lengths` and `position_ids` mark different documents"),
        ({"position_ids": list(range(16)), "attention_mask": [1] * 8 + [2] * 8}, "Row 1: `attention_mask` holds 2"),
    ],
)
def test_marks_that_cannot_be_right_are_named(fields, message):
    with pytest.raises(PadkitError, match=message):
        UnifiedCollator(None)([packed(PACKS[1]), packed(PACKS[0]) | fields])
