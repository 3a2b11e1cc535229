"""How rows are laid out where neither `model=` nor a Trainer has brought the model."""

from dataclasses import replace

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.probe.checkpoints import Measure, checkpoint_rules
from hf_padkit.rows.field_table import FieldTable
from hf_padkit.rows.fields import SPAN_FIELDS


def by_the_checkpoint(collation: Collation, table: FieldTable, measure: Measure) -> Collation:
    """Return the collation with the layouts that are safe for the tokenizer's checkpoint, if that is known."""
    head = _head_for(collation, table)
    # Only the model itself can be tried with images.
    rules = None if any(table.images) else checkpoint_rules(collation.tokenizer, measure, head)
    if rules and not (rules.measured and rules.input_name == table.input_name):
        rules = None
    # Only a decoder's prompt gains from the left, and the head that will read the batch is a guess.
    may_be_a_prompt = table.labels is None and head is None and not collation.seems_an_encoder
    if collation.padding_side or may_be_a_prompt:
        return replace(collation, rules=rules)
    return replace(collation, rules=rules, padding_side="left" if rules and rules.padded_kind() == "left" else "right")


def _head_for(collation: Collation, table: FieldTable) -> str | None:
    """Return the head that such rows need. None stands for that of the checkpoint."""
    if table.choices:
        return "MULTIPLE_CHOICE"
    if SPAN_FIELDS[0] in table.fixed:
        return "QUESTION_ANSWERING"
    return "SEQUENCE_CLASSIFICATION" if "example" in (table.labels, collation.task.labels) else None
