"""One record for each task: what its labels are, what its loss is a mean over, and what its head scores."""

from dataclasses import dataclass
from typing import Literal

from hf_padkit.errors import PadkitError

TaskName = Literal[
    "causal_lm",
    "masked_lm",
    "seq2seq",
    "sequence_classification",
    "token_classification",
    "question_answering",
    "multiple_choice",
    "ctc",
]
LabelKind = Literal["causal", "tags", "targets", "example", "span"]
"""The row's own next tokens, one for each token, a sequence of their own, one for the row, or two positions."""
Reduction = Literal[
    "labels",
    "shifted labels",
    "rows",
    "sum",
    "all labels",
    "all shifted labels",
    "all rows",
    "label weights",
    "shifted label weights",
    "row weights",
]
"""What a loss is a mean over. "sum" is no mean at all.

Where there are `loss_weights`, the first three count what has a weight other than 0. A loss of the user's may count
all of them instead, or add up their weights.
"""


@dataclass(frozen=True)
class Task:
    name: TaskName | None = None
    labels: LabelKind | None = None
    scores: Literal["vocabulary", "classes", "letters", "choices", "positions"] | None = None
    """What the head's logits run over."""
    loss_over: Reduction = "labels"
    heads: tuple[str, ...] = ()
    """How Transformers, and code on the Hub, end the names of such models."""
    masks_tokens: bool = False
    """The collator makes the labels, by hiding tokens."""
    generates: bool = False

    @property
    def known(self) -> bool:
        return self.name is not None

    @property
    def is_causal(self) -> bool:
        return self.labels == "causal"

    @property
    def labels_each_token(self) -> bool:
        return self.labels in ("causal", "tags")

    @property
    def predicts_its_input(self) -> bool:
        """A language model, for which plain text is enough."""
        return self.labels_each_token and self.scores == "vocabulary"

    @property
    def feeds_a_decoder(self) -> bool:
        return self.labels == "targets" and self.generates

    @property
    def has_choices(self) -> bool:
        return self.scores == "choices"


UNKNOWN_TASK = Task()
"""Of a bare model or a head of the user's own. The labels themselves must tell what they are."""
CAUSAL_LM = Task("causal_lm", "causal", "vocabulary", "shifted labels", ("ForCausalLM",), generates=True)
MASKED_LM = Task("masked_lm", "tags", "vocabulary", heads=("ForMaskedLM",), masks_tokens=True)
SEQ2SEQ = Task("seq2seq", "targets", "vocabulary", generates=True)
TASKS: dict[str | None, Task] = {
    task.name: task
    for task in (
        CAUSAL_LM,
        MASKED_LM,
        SEQ2SEQ,
        Task(
            "sequence_classification",
            "example",
            "classes",
            heads=("ForSequenceClassification", "ForAudioClassification"),
        ),
        Task("token_classification", "tags", "classes", heads=("ForTokenClassification",)),
        Task("question_answering", "span", "positions", heads=("ForQuestionAnswering",)),
        Task("multiple_choice", "example", "choices", heads=("ForMultipleChoice",)),
        Task("ctc", "targets", "letters", "rows", ("ForCTC",)),
    )
}


def task_named(name: str | None) -> Task:
    if name is None:
        return UNKNOWN_TASK
    if not isinstance(name, str) or name not in TASKS:
        raise PadkitError(f"task is {name!r}. Use one of {', '.join(map(repr, TASKS))}.")
    return TASKS[name]
