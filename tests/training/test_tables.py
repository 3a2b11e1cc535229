"""The Trainer takes rows as people hold them."""

import pandas as pd
import pytest

from hf_padkit import PadkitError, PadkitTrainer, UnifiedCollator, encode
from tests.support.training import (
    arguments,
    assert_exact_steps,
    completions,
    loss_of_one_batch,
    numeral_tokenizer,
    problem,
)


def encoded(rows, **options):
    return [
        {name: row[name] for name in ("input_ids", "labels")} for row in encode(rows, numeral_tokenizer(), **options)
    ]


@pytest.mark.parametrize("hold", [pd.DataFrame, dict])
@pytest.mark.parametrize("order", ["sequential", "group_by_length"])
def test_a_table_with_columns_of_its_own(hold, order, tmp_path):
    model, rows = problem("llama")[0], completions(4)
    table = hold({"q": [row["prompt"] for row in rows], "a": [row["completion"] for row in rows]})
    args, columns = arguments(tmp_path, train_sampling_strategy=order), {"prompt": "q", "completion": "a"}
    trainer = PadkitTrainer(model, args, None, table, {"dev": table}, numeral_tokenizer(), columns=columns)
    assert_exact_steps(trainer, [encoded(rows)])
    loss = pytest.approx(loss_of_one_batch(model, encoded(rows)).item(), rel=1e-5)
    assert trainer.evaluate()["eval_dev_loss"] == loss and trainer.evaluate(table)["eval_loss"] == loss
    assert trainer.predict(table).metrics["test_loss"] == loss


def test_sets_named_like_columns_stay_sets(tmp_path):
    trainer = PadkitTrainer(problem("llama")[0], arguments(tmp_path), processing_class=numeral_tokenizer())
    assert {"eval_text_loss", "eval_code_loss"} <= set(trainer.evaluate({"text": completions(), "code": completions()}))


def test_train_on_the_last_turn(tmp_path):
    turns = [{"role": role, "content": f"{10 + at} 40"} for at, role in enumerate(["user", "assistant"] * 2)]
    rows, model = [{"messages": turns}], problem("llama")[0]
    trainer = PadkitTrainer(model, arguments(tmp_path), None, rows, None, numeral_tokenizer(), train_on="last")
    assert [label for label in encoded(rows, train_on="last")[0]["labels"] if label != -100] == [13, 40, 2]
    assert_exact_steps(trainer, [encoded(rows, train_on="last")])


def test_options_for_a_collator_that_was_given_are_refused(tmp_path):
    with pytest.raises(PadkitError, match="Pass it to UnifiedCollator"):
        PadkitTrainer(problem("llama")[0], arguments(tmp_path), UnifiedCollator(numeral_tokenizer()), train_on="last")
