"""A mark that says "do not learn this" is honoured or refused, in training and in `score`."""

import datasets
import numpy as np
import pytest
import torch

from hf_padkit import PadkitError, PadkitTrainer, PadkitWarning, UnifiedCollator, encode, predict, score
from tests.support.collating import decoder_tokenizer, encoder_tokenizer
from tests.support.training import arguments, assert_exact_steps, numeral_tokenizer, problem
from tests.support.zoo import tiny_model

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
TOKENIZER, ENCODER = decoder_tokenizer(chat_template=TEMPLATE), encoder_tokenizer()
MODEL = tiny_model("llama", vocab_size=len(TOKENIZER))
IDS, ANSWERED = [11, 12, 13, 14, 15], {"prompt": "2+2=", "completion": "5"}
ENTRY_POINTS = {
    "encode": lambda rows: encode(rows, TOKENIZER, task="causal_lm"),
    "collator": lambda rows: UnifiedCollator(TOKENIZER, task="causal_lm")(rows),
    "score": lambda rows: score(MODEL, TOKENIZER, rows),
}


def chat(**mark):
    turns = [("user", "2+2?"), ("assistant", "5"), ("user", "No"), ("assistant", "4")]
    return [{"role": role, "content": text} | (mark if text == "5" else {}) for role, text in turns]


def learnt(row):
    return TOKENIZER.decode([label for label in row["labels"] if label != -100])


@pytest.mark.parametrize("name", ["loss_mask", "loss_masks", "assistant_mask", "response_mask"])
@pytest.mark.parametrize("mask", [[0, 0, 0, 1, 1], np.arange(5) > 2, [0.0, 0.0, 0.0, 0.5, 1.0]])
def test_a_mask_takes_the_labels_off_its_tokens(name, mask):
    rows = [{"input_ids": IDS, name: mask}, {"input_ids": IDS}]
    batch = ENTRY_POINTS["collator"](rows)
    assert batch["labels"].tolist() == [[-100, -100, -100, 14, 15], IDS]
    assert batch[name][0].tolist() == list(mask)
    assert encode(rows, TOKENIZER)[0]["labels"] == [-100, -100, -100, 14, 15]
    result = score(MODEL, TOKENIZER, rows)[0]
    logprobs = MODEL(torch.tensor([IDS])).logits[0].log_softmax(-1)
    torch.testing.assert_close(result.token_logprobs, logprobs[[2, 3], [14, 15]])


def test_the_trainer_honours_a_mask(tmp_path):
    model, rows = problem("llama", 4)
    masked = [{"input_ids": row["input_ids"], "loss_mask": [int(one != -100) for one in row["labels"]]} for row in rows]
    trainer = PadkitTrainer(
        model, arguments(tmp_path), None, datasets.Dataset.from_list(masked), None, numeral_tokenizer()
    )
    assert_exact_steps(trainer, [rows])


def test_a_mask_takes_tags_off():
    row, task = {"input_ids": [5, 6, 7], "labels": [1, 0, 2], "loss_mask": [1, 0, 1]}, "token_classification"
    assert UnifiedCollator(ENCODER, task=task)([row])["labels"].tolist() == [[1, -100, 2]]
    assert encode([row], ENCODER, task=task)[0]["labels"] == [1, -100, 2]


@pytest.mark.parametrize(("task", "more"), [("seq2seq", {"labels": [8, 9, 10]}), ("masked_lm", {})])
def test_a_mask_that_cannot_be_honoured_is_refused(task, more):
    rows = [{"input_ids": [5, 6, 7], "loss_mask": mask} | more for mask in ([1, 1, 1], [1, 0, 1])]
    for read in (UnifiedCollator(ENCODER, task=task), lambda rows: encode(rows, ENCODER, task=task)):
        with pytest.raises(PadkitError, match="Row 1: `loss_mask` holds a 0"):
            read(rows)


@pytest.mark.parametrize("name", ["loss", "train", "training", "trainable", "loss_mask", "weight", "masked"])
@pytest.mark.parametrize("spell", [bool, int, str])
def test_a_marked_turn_is_not_learnt(name, spell):
    off = name == "masked"
    rows = [{"messages": chat(**{name: spell(off)})}, {"messages": chat(**{name: spell(not off)})}]
    for data in (rows, datasets.Dataset.from_list(rows)) if spell is bool else (rows,):
        assert [learnt(row) for row in encode(data, TOKENIZER)] == ["4<|end|>", "5<|end|>4<|end|>"]


def test_a_marked_turn_is_not_scored_also_in_sharegpts_form():
    speakers = {"user": "human", "assistant": "gpt"}
    turns = [{"from": speakers[one.pop("role")], "value": one.pop("content")} | one for one in chat(loss=False)]
    for result in score(MODEL, TOKENIZER, [chat(train=False), {"conversations": turns}]):
        assert TOKENIZER.decode(result.token_ids) == "4<|end|>"


@pytest.mark.parametrize("mark", [{"learn": False}, {"reward": -1.0}, {"weight": "half"}])
def test_a_key_that_may_be_a_mark_gets_one_warning(mark):
    with pytest.warns(PadkitWarning, match=f"`{next(iter(mark))}`.*row 1") as caught:
        encode([chat(turn_id=3), chat(**mark), chat(**mark)], TOKENIZER)
    assert len(caught) == 1


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(content=[{"type": "text", "text": "5", "train": False}]), "`train` marks a part of message 1"),
        (chat(train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]), "`train_detail` marks a part"),
        (chat(loss_mask=[0, 1]), "`loss_mask` marks a part"),
        ([chat()[0], {"role": "critic", "content": "5", "loss": False}], "message 1 is marked"),
        ({"messages": chat(), "loss_mask": [0, 0, 0, 1]}, "`loss_mask` has 4 values"),
        ({"messages": chat(), "train": [False, False, False, True]}, "`train` is a list of marks"),
        ({"messages": chat(), "train": False}, "`train` is False"),
        ({"text": "a b", "masked": True}, "`masked` is True"),
        ({"input_ids": IDS, "loss_mask": 0}, "`loss_mask` is 0"),
        (ANSWERED | {"loss": False}, "`loss` is False"),
        (ANSWERED | {"label": False}, "preference.*KTOTrainer"),
        ({"prompt": chat()[:1], "completion": chat()[1:2], "label": np.False_}, "preference"),
        ({"messages": chat(), "label": False}, "preference"),
        ({"instruction": "a", "output": "b", "kto_tag": False}, "preference"),
        ({"input_ids": IDS, "labels": IDS, "label": False}, "preference"),
    ],
)
def test_other_marks_are_refused(row, message, entry):
    with pytest.raises(PadkitError, match=f"Row 1.*{message}"):
        ENTRY_POINTS[entry]([{"input_ids": IDS}, row])


def test_what_is_no_such_mark_passes():
    for more in ({"label": True}, {"train": True}, {"loss": 0.0}, {"weight": 2.0}):
        assert learnt(encode([ANSWERED | more], TOKENIZER)[0]) == "5</s>"
    assert learnt(encode([{"text": "a b", "label": False}], TOKENIZER, task="causal_lm")[0]) == "a b"
    assert encode([{"messages": chat(), "label": False}], TOKENIZER)[0]["labels"] is False
    assert len(predict(MODEL, TOKENIZER, [ANSWERED | {"label": False, "train": False}])) == 1


def test_a_label_of_0_beside_an_answer_gets_one_warning():
    with pytest.warns(PadkitWarning, match="`label` 0 .*row 1") as caught:
        encode([ANSWERED | {"label": label} for label in (1, 0, 0)], TOKENIZER)
    assert len(caught) == 1


@pytest.mark.parametrize("task", [None, "causal_lm"])
def test_a_row_without_weight_gets_no_labels(task):
    rows = [ANSWERED | {"weight": weight} for weight in (1.0, 0.0)]
    with pytest.warns(PadkitWarning, match="1 of 2 rows are left with no label"):
        assert [learnt(row) for row in encode(rows, TOKENIZER, task=task)] == ["5</s>", ""]
    assert [len(result.token_ids) for result in score(MODEL, TOKENIZER, rows)] == [2, 0]
