"""What the name of a field says about it."""

import re
from collections.abc import Container
from typing import Any

Row = dict[str, Any]
"""Columns or fields by name, as a dataset gives them or a model takes them."""
Rows = Any
"""A Dataset, a list, a stream, or whatever else holds rows."""

IGNORED = -100
"""The label that losses ignore."""
ADAPTER_COLUMN = "adapter_names"
INPUT_NAMES = ("input_ids", "input_values", "input_features")
LABEL_NAMES = ("labels", "label", "label_ids")
SHIFT_LABELS = "shift_labels"
"""A causal model's labels, each at the position that predicts it."""
LOSS_WEIGHTS = "loss_weights"
"""A factor for each label's loss, or one for the whole row."""
LABEL_ORDER = "label_names"
"""The names of the classes in the order in which a row's labels number them."""
SPENT_MASKS = ("completion_mask", "assistant_masks")
"""These are used up in making the labels. The other masks stay in a batch, since a user's own loss may read them."""
LOSS_MASKS = (*SPENT_MASKS, "loss_mask", "loss_masks", "assistant_mask", "response_mask")
SPAN_FIELDS = ("start_positions", "end_positions")
TARGET_FIELDS = ("decoder_input_ids", "decoder_attention_mask")
TAG_COLUMNS = ("ner_tags", "tags", "pos_tags", "upos", "chunk_tags", "xpos")

PER_TOKEN_FIELDS = frozenset(
    {
        "token_type_ids",
        "position_ids",
        "special_tokens_mask",
        "global_attention_mask",
        "bbox",
        LOSS_WEIGHTS,
        SHIFT_LABELS,
        *LOSS_MASKS,
    }
)

_BOOKKEEPING = re.compile(
    r"(.*_)?(id|idx|index|uid|guid|uuid|qid|len|lengths?|count|number|timestamp)"
    r"|(n|num)_(tokens|words|chars|characters|samples|frames)"
    r"|__.*|row|split|fold|duration|sampling_rate|offset_mapping|overflow_to_sample_mapping|overflowing_tokens"
    r"|num_truncated_tokens|word_ids|sequence_ids|" + "|".join(TAG_COLUMNS)
)


def is_bookkeeping(name: object) -> bool:
    """Whether a column of this name describes the row, rather than being an input to a model or a loss."""
    return not isinstance(name, str) or _BOOKKEEPING.fullmatch(name.lower()) is not None


def label_name_in(names: Container[str]) -> str | None:
    return next((name for name in LABEL_NAMES if name in names), None)
