"""The tasks that padkit knows. They stand apart so that `encode` can name them without loading torch."""

from typing import Literal, get_args

Task = Literal[
    "causal_lm",
    "masked_lm",
    "seq2seq",
    "sequence_classification",
    "token_classification",
    "question_answering",
    "multiple_choice",
    "ctc",
]
TASKS: tuple[Task, ...] = get_args(Task)
