"""Modules that are not of Transformers."""

import math

import pytest
import torch
from torch import nn
from transformers import AutoTokenizer

from hf_padkit import PadkitError, check_consistency, pool
from hf_padkit.rnn import SequenceCollator, run_rnn
from tests.support.collators import padding
from tests.support.zoo import tiny_model, token_rows

ROWS = token_rows([4, 17, 2, 9, 9])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.dropout = nn.Embedding(100, 8, padding_idx=0), nn.Dropout(0.5)
        self.lstm, self.head = nn.LSTM(8, 6, batch_first=True, bidirectional=True), nn.Linear(12, 3)

    def exact(self, batch):
        return run_rnn(self.lstm, self.dropout(self.embedding(batch.inputs)), batch.lengths)[0]

    def careless(self, batch):
        return self.lstm(self.embedding(batch.inputs))[0]


def case_for(forward, collator=None, inputs=ROWS):
    report = check_consistency(Recurrent(), inputs=inputs, collator=collator or SequenceCollator(), forward=forward)
    (case,) = report.cases
    assert case.name == "collator" and report.ok == (case.status == "pass")
    return case


def classify(model, batch):
    return model.head(pool(model.exact(batch), batch.mask, "mean"))


@pytest.mark.parametrize("forward", [classify, lambda m, b: m.head(m.exact(b)), lambda m, b: classify(m, b).squeeze()])
@pytest.mark.parametrize("inputs", [ROWS, [(torch.tensor(row), 1) for row in ROWS], None])
def test_a_sound_lstm_passes(forward, inputs):
    assert case_for(forward, inputs=inputs).status == "pass"


@pytest.mark.parametrize("forward", [lambda m, b: m.head(m.careless(b)[:, -1]), lambda m, b: m.head(m.careless(b))])
def test_an_lstm_that_reads_its_padding(forward):
    case = case_for(forward)
    assert (case.status, case.cause, case.first_module) == ("fail", "padding_leaks", "lstm")
    assert "reads what the padding holds" in case.reason and case.diff_after_fix <= case.tolerance


def test_a_mean_over_the_padded_width():
    case = case_for(lambda model, batch: model.head(model.exact(batch).mean(1)))
    assert (case.status, case.cause, case.first_module) == ("fail", "padding_leaks", "head")
    assert "mean over the padded width" in case.reason


def test_rows_sorted_for_packing_and_not_put_back():
    case = case_for(classify, lambda rows: SequenceCollator()(sorted(rows, key=len, reverse=True)))
    assert case.cause == "wrong_order"


def test_statistics_of_the_batch():
    assert case_for(lambda model, batch: (out := classify(model, batch)) + out.mean(0)).cause == "examples_leak"


def test_packed_features():
    torch.manual_seed(0)
    gru, rows = nn.GRU(3, 4), [torch.randn(length, 3) for length in (5, 2, 8)]
    options = {"inputs": rows, "collator": SequenceCollator(packed=True)}
    assert check_consistency(gru, forward=lambda model, batch: model(batch.inputs)[1][0], **options).ok


def test_a_collator_that_wants_tokenized_rows_gets_them():
    case = case_for(lambda model, batch: model.lstm(model.embedding(batch["input_ids"]))[0][:, -1], padding())
    assert case.cause == "padding_leaks"


def test_own_pooling_on_a_transformer():
    model = tiny_model("bert", "base")
    report = check_consistency(model, forward=lambda m, batch: m(**batch).last_hidden_state.mean(1))
    assert not report.ok and report.cases[0].cause == "padding_leaks"
    assert 0.01 < report.cases[0].max_abs_diff < math.inf  # a batch that raises is infinitely far off
    assert check_consistency(model, forward=lambda m, b: pool(m(**b).last_hidden_state, b["attention_mask"], "mean")).ok
    report = check_consistency(model, collator=padding(mask=None), forward=lambda m, batch: m(**batch).pooler_output)
    assert report.cases[0].cause == "missing_attention_mask"


def test_what_cannot_be_checked_says_why():
    with pytest.raises(PadkitError, match="collator="):
        check_consistency(Recurrent())
    with pytest.raises(PadkitError, match="one row for each example"):
        case_for(lambda model, batch: model.exact(batch).transpose(0, 1))


@pytest.mark.pretrained
def test_rows_with_an_answer_are_tokenized_for_a_collator_that_needs_ids():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    rows = [{"prompt": prompt, "completion": " door"} for prompt in ("The", "The baker opened the")]
    report = check_consistency(
        nn.Embedding(len(tokenizer), 4),
        tokenizer,
        inputs=rows,
        collator=SequenceCollator(),
        forward=lambda embed, batch: embed(batch.inputs).mean(1),
    )
    assert report.cases[0].status == "fail"
    assert report.cases[0].cause == "padding_leaks" and report.cases[0].max_abs_diff < math.inf
