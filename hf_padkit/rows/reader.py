"""The one reading of a row: from whatever a user holds to the model's inputs and their labels."""

import warnings
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, starmap
from typing import Any

from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.rows.answers import encode_completions, encode_extractions, first_answer, without_its_answer
from hf_padkit.rows.branches import Branch, with_branches, without_branches
from hf_padkit.rows.chats.history import earlier_turns
from hf_padkit.rows.chats.labelling import ChatEncoder
from hf_padkit.rows.chats.messages import BareChat
from hf_padkit.rows.chats.templates import ChatSettings, Conversation
from hf_padkit.rows.columns.languages import LANGUAGE_COLUMNS, Languages
from hf_padkit.rows.columns.loss_marks import (
    ROW_MARKS,
    may_be_unwanted,
    require_row_to_learn,
    require_wanted_answer,
    weighs_nothing,
)
from hf_padkit.rows.columns.nulls import OPTIONAL_FIELDS, without_nulls
from hf_padkit.rows.columns.padding import pad_only_id, with_masks_on_padding
from hf_padkit.rows.columns.unread import Reading, is_filled, refuse_unread, unread_columns
from hf_padkit.rows.fields import (
    ADAPTER_COLUMN,
    IGNORED,
    INPUT_NAMES,
    LABEL_NAMES,
    LOSS_MASKS,
    LOSS_WEIGHTS,
    Row,
    label_name_in,
)
from hf_padkit.rows.head import Head
from hf_padkit.rows.media.image_sources import with_listed_images
from hf_padkit.rows.media.images import IMAGES, is_image_field
from hf_padkit.rows.media.speech import Speech
from hf_padkit.rows.media.vision import Vision
from hf_padkit.rows.ragged import is_single, numbers_in
from hf_padkit.rows.shapes import (
    BESIDE_A_CHAT,
    SHAPE_COLUMNS,
    Form,
    Shape,
    Use,
    holds_turns,
    is_chat,
    require_usual_names,
    shapes_of,
    tags_words,
)
from hf_padkit.rows.tokenizing import (
    Tokenizer,
    ended_with_eos,
    require_text,
    require_tokenizer,
    text_part,
    tokenize,
    tokenize_texts,
)
from hf_padkit.rows.words import encode_words
from hf_padkit.tasks import UNKNOWN_TASK, Task

_RAW_SHAPES = (
    "Raw rows need `text`, `text` and `text_pair`, `prompt` and `completion`, `instruction` and `output`, `messages`, "
    '`source` and `target`, or `tokens` and `tags`. Name others with columns={"prompt": "q", "completion": "a"}.'
)
_UNWANTED = (
    "An answer is learnt though its row has the `label` 0 (first in row {}). If that marks it as a bad one, filter out "
    "such rows. If it is a class, remove the column."
)
_ROWS_SEARCHED_FOR_UNREAD_TEXT = 16
_ANSWER_COLUMNS = ("completion", "response", "answer", "answers", "output", "target", "tags", "label", "labels")


@dataclass(frozen=True)
class RowReader:
    processor: Tokenizer
    """A tokenizer, a processor or a feature extractor. None will do for token ids."""
    task: Task = UNKNOWN_TASK
    use: Use = "learn"
    head: Head = field(default_factory=Head)
    ignored: int = IGNORED
    truncation: bool = False
    limit: int | None = None
    """Pairs are cut to it here, from their longer text, since only the tokenizer knows where one ends."""
    advice: str = ""
    """What the caller's user can do about a row of no known shape."""
    columns: Mapping[str, str] | None = None
    """The rows' own name for each usual column."""
    offsets: bool = False
    """Whether plain texts keep the characters of each token."""
    warned: set[str] = field(default_factory=set)
    chats: ChatSettings = field(default_factory=ChatSettings)
    add_eos: bool = False
    """Whether plain texts end with the EOS."""

    def __post_init__(self) -> None:
        require_usual_names(self.columns)

    def read(self, rows: Sequence[object], numbers: Sequence[int]) -> list[Row]:
        """The rows with the model's inputs in place of their raw columns. Encoded rows gain at most a mask."""
        if self.use != "prompt" and not self.columns and _hold_flat_ids(rows) and not _hold_marks_or_nulls(rows):
            return with_masks_on_padding(rows, self.pad_id)  # type: ignore[arg-type]
        results = [self.as_row(row, number) for row, number in zip(rows, numbers, strict=True)]
        results = with_masks_on_padding(results, self.pad_id)
        groups: dict[Shape, list[int]] = defaultdict(list)
        self.vision.begin_reading()
        for at, row in enumerate(results):
            shape = self.shape_of(row)
            if self.use == "learn" and not ROW_MARKS.isdisjoint(row):
                self._check_marks(row, shape, numbers[at])
            if shape:
                self.refuse_unread(row, shape, numbers[at])
                results[at] = with_listed_images(row, numbers[at], has_processor=self.vision.is_on)
                groups[shape].append(at)
            elif self._is_speech(row):
                transcribe = self.use == "learn" and self.task.labels != "example"
                results[at] = self.speech.encoded(self._renamed(row, SHAPE_COLUMNS), numbers[at], transcribe=transcribe)
            elif "input_ids" not in row:
                raise self._unknown_shape(row, numbers[at])
            elif self.use == "prompt" and not self.task.feeds_a_decoder:
                results[at] = without_its_answer(without_branches(row))
        for shape, members in groups.items():
            require_tokenizer(self.tokenizer, f"{self._noun} {numbers[members[0]]}")
            raw = [results[at] for at in members]
            encoded = self._encode(shape, raw, [numbers[at] for at in members])
            self.warn_of_unread_text(raw)
            for at, new in zip(members, encoded, strict=True):
                if LOSS_WEIGHTS in new and results[at].get(LOSS_WEIGHTS) is not None:
                    raise PadkitError(
                        f"Row {numbers[at]} has `{LOSS_WEIGHTS}`, and its messages have weights too. Keep one of them."
                    )
                results[at] = self._others(results[at], shape, new) | new
        if self.use == "learn":
            results = [self._without_labels(row) if weighs_nothing(row) else row for row in results]
        if self.use == "prompt":
            for row, number in zip(results, numbers, strict=True):
                if isinstance(ids := row.get("input_ids"), Sized) and not len(ids):
                    raise PadkitError(f"Prompt {number} has no tokens. Give it some text or a BOS token, or drop it.")
        return results

    def as_row(self, row: Any, number: int) -> Row:
        """A dict, also for a bare text, pair, chat, list of ids or clip."""
        if isinstance(row, Mapping):
            row = self._with_named_columns(dict(row), number) if self.columns else dict(row)
            return _without_batch_axis(self.without_nulls(row), but_images=self.vision.joins_images)
        if self.head.input_name != "input_ids":
            return {"audio" if self.speech.extractor else self.head.input_name: row}
        if isinstance(row, str):
            return {"text": row}
        if is_chat(row):
            return BareChat(messages=row)
        if isinstance(row, tuple | list) and len(row) == 2 and isinstance(row[0], str):
            return {"text": row[0], "text_pair": row[1]}
        if is_single(row) or (len(row) and isinstance(next(iter(row)), str | float | None)):
            raise PadkitError(
                f"{self._noun} {number} is {row!r:.60}. Give a text, a pair of texts, a list of messages, a list of "
                "token ids or a dict of fields, or filter it out."
            )
        return _without_batch_axis({"input_ids": row})

    def without_nulls(self, row: Row) -> Row:
        filled = without_nulls(row, self.columns, self.shape_of, needs_a_label=not self.task.predicts_its_input)
        # To a speech model, a transcript without its clip is no plain text.
        return row if self.speech.extractor and self._is_speech(row) and not self._is_speech(filled) else filled

    def shape_of(self, row: Row) -> Shape | None:
        """None for a row that is encoded already, or holds speech, or nothing that is known."""
        is_raw_text = "input_ids" not in row and not self._is_speech(row)
        return next(shapes_of(row, self.task, self.use, self.columns), None) if is_raw_text else None

    def form_of(self, shape: Shape) -> Form:
        """The task decides whether a second text is a target, a completion or half of a pair."""
        if shape.form == "extraction" and (self.task.generates or (self.use == "prompt" and not self.task.known)):
            return "instruction"
        if shape.form not in ("completion", "translation") or not self.task.known:
            return shape.form
        return "translation" if self.task.feeds_a_decoder else "completion" if self.task.is_causal else "text"

    def tag_column(self, shape: Shape) -> str | None:
        return shape.columns.get("tags") if self.use == "learn" and tags_words(self.task) else None

    def warn_of_unread_text(self, rows: Sequence[Row]) -> None:
        for row in rows[:_ROWS_SEARCHED_FOR_UNREAD_TEXT]:
            shape = self.shape_of(row)
            # Whoever has named the columns to read has left the others on purpose.
            if (
                shape
                and all(cell is not None for cell in shape.parts_of(row).values())
                and not (self.columns or {}).keys() & SHAPE_COLUMNS
                and (unread := [one for one in unread_columns(row, shape, self.use) if one not in self.warned])
            ):
                self.warned.update(unread)
                read, left = (" and ".join(f"`{name}`" for name in names) for names in (shape.columns.values(), unread))
                example = (
                    '{"instruction": ..., "output": ...}, which reads `history` as earlier turns'
                    if "history" in unread and holds_turns(row["history"])
                    else '{"prompt": ..., "completion": ...} or {"text": ..., "text_pair": ...}'
                )
                warnings.warn(
                    f"The rows are read from {read}, so the model never sees {left}. If it should, name the parts "
                    f"with columns=, as in columns={example}. If not, remove the column, or name the ones to read.",
                    PadkitWarning,
                    stacklevel=2,
                )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return text_part(self.processor)

    @cached_property
    def pad_id(self) -> int | None:
        """The id that can only be padding."""
        return pad_only_id(self.tokenizer)

    @cached_property
    def speech(self) -> Speech:
        return Speech.of(self.processor, self.head.decoder_start, self.truncation, any_length=self.use == "prompt")

    @cached_property
    def vision(self) -> Vision:
        return Vision(self.processor, self.head, self.ignored)

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.vision.placeholders if self.vision.is_on else None)

    @cached_property
    def languages(self) -> Languages:
        return Languages(self.tokenizer)

    def refuse_unread(self, row: Row, shape: Shape, number: int) -> None:
        if len(row) > len(shape.columns):
            reading = Reading(
                self.form_of(shape), self.use == "learn" and not self.task.masks_tokens, self.languages.are_known
            )
            refuse_unread(row, shape, reading, self.columns or {}, f"{self._noun} {number}")

    def _check_marks(self, row: Row, shape: Shape | None, number: int) -> None:
        require_row_to_learn(row, number)
        if not self._learns_an_answer(row, shape):
            return
        require_wanted_answer(row, number)
        if may_be_unwanted(row) and _UNWANTED not in self.warned:
            self.warned.add(_UNWANTED)
            warnings.warn(_UNWANTED.format(number), PadkitWarning, stacklevel=3)

    def _learns_an_answer(self, row: Row, shape: Shape | None) -> bool:
        """Otherwise a `label` is the class of the row."""
        if shape is None:
            return self.task.generates and not all(is_single(row.get(name)) for name in ("labels", *LOSS_MASKS))
        form = self.form_of(shape)
        if self.task.known:
            return self.task.generates and form in ("completion", "translation", "instruction", "chat")
        return form in ("completion", "translation", "instruction") or (
            form == "chat" and "completion" in shape.columns
        )

    def _without_labels(self, row: Row) -> Row:
        """A causal model learns nothing of the row. For other tasks, its weight is left to the user's own loss."""
        is_causal = self.task.is_causal or (not self.task.known and _labels_its_ids(row))
        if not is_causal or is_single(row.get("input_ids")):
            return row
        return without_branches(row) | {"labels": [self.ignored] * len(row["input_ids"])}

    def _encode(self, shape: Shape, rows: Sequence[Row], numbers: Sequence[int]) -> list[Row]:
        form, tokenizer, names = self.form_of(shape), self.tokenizer, list(shape.columns.values())
        if form == "preference":
            raise PadkitError(
                f"Row {numbers[0]} holds a preference, `{names[0]}` over `{names[1]}`, which has no labels. Train with "
                "TRL's DPOTrainer or RewardTrainer, and call hf_padkit.unpad on its model. To learn the better answers "
                f'alone, pass columns={{"completion": "{names[0]}"}}, or {{"messages": "{names[0]}"}} for whole chats.'
            )
        if form == "instruction":
            prompts = [
                self._as_a_prompt(shape.parts_of(row), row, at) | {IMAGES: row.get(IMAGES)}
                for row, at in zip(rows, numbers, strict=True)
            ]
            return self._encode(next(shapes_of(prompts[0], self.task, self.use)), prompts, numbers)
        shown = [at for at, row in enumerate(rows) if self.vision.is_on and row.get(IMAGES)]
        if shown and (form in ("extraction", "words") or (form == "text" and len(names) > 1)):
            raise PadkitError(f"Row {numbers[shown[0]]} has an image, which goes with a chat, a text or a prompt only.")
        if form == "extraction":
            wanted = [name for name in shape.columns if name != "answers" or self.use == "learn"]
            parts = [{name: row[shape.columns[name]] for name in wanted} for row in rows]
            return encode_extractions(tokenizer, parts, numbers, self.limit)
        if form == "words":
            tags = self.tag_column(shape)
            return encode_words(tokenizer, rows, numbers, names[0], tags, self.head.label_ids, self.ignored)
        ignored = self.ignored if self.use == "learn" and (self.task.is_causal or not self.task.known) else None
        if form == "chat":
            # Unless the task says otherwise, a chat with a class or a score is there to be classified.
            scored = not self.task.known and is_single(rows[0].get(label_name_in(rows[0]) or "", []))
            return self._encode_chats(shape, rows, numbers, None if scored else ignored)
        names = names[:1] if self.use == "prompt" and shape.form != "text" else names
        texts = [[require_text(row[name], name, at) for row, at in zip(rows, numbers, strict=True)] for name in names]
        encoded = self._in_their_languages(form, rows, numbers, texts, ignored)
        if self.add_eos and len(texts) == 1:
            if shown:
                raise PadkitError(f"Row {numbers[shown[0]]} has an image, so write the EOS into its text, not add_eos.")
            encoded = ended_with_eos(tokenizer, encoded, texts[0])
        for at in shown:
            text = self.vision.text_of(*(part[at] for part in texts[: 1 + (form == "completion")]))
            targets = {"labels": encoded[at].pop("labels")} if form == "translation" and len(texts) > 1 else {}
            encoded[at] = self.vision.expanded(encoded[at], text, rows[at][IMAGES], numbers[at]) | targets
        return encoded

    def _in_their_languages(
        self, form: Form, rows: Sequence[Row], numbers: Sequence[int], texts: list[list[str]], ignored: int | None
    ) -> list[Row]:
        if all(LANGUAGE_COLUMNS.isdisjoint(row) for row in rows):
            return self._encode_texts(self.tokenizer, form, texts, ignored)
        encoded = list[Row]()
        for at, (row, number) in enumerate(zip(rows, numbers, strict=True)):
            tokenizer = self.languages.tokenizer_for(row, number)
            encoded += self._encode_texts(tokenizer, form, [[part[at]] for part in texts], ignored)
        return encoded

    def _encode_texts(self, tokenizer: Tokenizer, form: Form, texts: list[list[str]], ignored: int | None) -> list[Row]:
        options: Row = {"return_offsets_mapping": True} if self.offsets and tokenizer.is_fast else {}
        if len(texts) == 1:
            return tokenize_texts(tokenizer, texts[0], **options)
        if form == "completion":
            return encode_completions(tokenizer, texts[0], texts[1], ignored)
        if form == "translation":
            sources, targets = tokenize_texts(tokenizer, texts[0]), tokenize(tokenizer, text_target=texts[1])
            return [source | {"labels": target} for source, target in zip(sources, targets["input_ids"], strict=True)]
        options |= {"truncation": True, "max_length": self.limit} if self.limit else {}
        return tokenize_texts(tokenizer, list(zip(texts[0], texts[1], strict=True)), **options)

    def _encode_chats(
        self, shape: Shape, rows: Sequence[Row], numbers: Sequence[int], ignored: int | None
    ) -> list[Row]:
        encoder, vision = self._chat_encoder, self.vision
        chats = [self.chat_in(shape, row, number) for row, number in zip(rows, numbers, strict=True)]
        if self.use == "run":
            chats = [encoder.opened_if_asked(chat, generates=self.task.generates) for chat in chats]
        if vision.is_on:
            images = [list(row.get(IMAGES) or ()) for row in rows]
            shown = (chat.showing(len(own), vision.placeholders) for chat, own in zip(chats, images, strict=True))
            return [self._with_images(chat, own, ignored) for chat, own in zip(shown, images, strict=True)]
        encoded = list[Row]()
        for is_asked, run in groupby(chats, self._is_asked):
            own = list(run)
            encoded += (
                encoder.prompts(own, self.limit) if is_asked else starmap(with_branches, encoder.whole(own, ignored))
            )
        return encoded

    def _is_asked(self, chat: Conversation) -> bool:
        return self.use == "prompt" or chat.ending == "open"

    def _with_images(self, chat: Conversation, sources: list[object], ignored: int | None) -> Row:
        def expanded(plain: Row, text: str, count: int = len(sources)) -> Row:
            return self.vision.expanded(plain, self.vision.text_of_a_chat(text), sources[:count], chat.number)

        if self._is_asked(chat):
            [plain] = self._chat_encoder.prompts([chat], None)
            row = expanded(plain, plain["rendered"])
            room = (self.limit or 0) - len(row["input_ids"]) + len(plain["input_ids"])
            if 3 * len(sources) < room < len(plain["input_ids"]):
                [plain] = self._chat_encoder.prompts([chat], room)
                return expanded(plain, plain["rendered"])
            return row
        [(plain, branches)] = self._chat_encoder.whole([chat], ignored)
        if not branches or ignored is None:
            return expanded(plain, plain["rendered"])
        # The longest rendering must have a place for every image.
        counts = [self.vision.placeholders_in(text) for text in (plain["rendered"], *(each.text for each in branches))]
        counts = [len(sources) if count == max(counts) else count for count in counts]
        row, expanded_branches = expanded(plain, plain["rendered"], counts[0]), []
        for branch, count in zip(branches, counts[1:], strict=True):
            whole = {name: values.tolist() for name, values in branch.after(plain["input_ids"], ignored).items()}
            if count <= counts[0]:  # otherwise it holds only what follows the last answer, and teaches nothing
                whole = expanded(whole, branch.text, count)
                expanded_branches.append(Branch.leaving(row["input_ids"], whole, ignored, images=count))
        return with_branches(row, expanded_branches)

    def chat_in(self, shape: Shape, row: Row, number: int) -> Conversation:
        template = self.vision.template_options.get("chat_template") or getattr(self.tokenizer, "chat_template", "")
        row = with_listed_images(row, number, has_processor=self.vision.is_on)
        chat = Conversation.of(shape.parts_of(row), row, number, self.chats, str(template))
        return replace(chat, options=self.vision.template_options | chat.options) if self.vision.is_on else chat

    def stop_tokens_of(self, row: Row, number: int) -> list[int]:
        """Return the tokens at which `encode` teaches a model to end its answer to this prompt, if that is a chat."""
        shape = self.shape_of(row)
        form = shape and self.form_of(shape)
        if shape and form == "instruction":
            return self.stop_tokens_of(self._as_a_prompt(shape.parts_of(row), row, number), number)
        return self._chat_encoder.stop_tokens(self.chat_in(shape, row, number)) if shape and form == "chat" else []

    def _as_a_prompt(self, parts: Row, row: Row, number: int) -> Row:
        """An instruction and its input as a chat, where the model is one for chats, and otherwise as paragraphs."""
        given = {name: cell for name, cell in parts.items() if name != "answers" and not (name == "input" and not cell)}
        if "answers" in parts:
            given["output"] = (first_answer(parts["answers"], number) or {"text": ""})["text"]
        answer = (
            {}
            if self.use == "prompt" or "output" not in given
            else {"completion": require_text(given["output"], "output", number)}
        )
        texts = [require_text(cell, name, number) for name, cell in given.items() if name != "output"]
        system = [require_text(row["system"], "system", number)] if row.get("system") else []
        history = earlier_turns(row.get("history"), number) if "instruction" in parts else []
        has_template = getattr(self.tokenizer, "chat_template", None) or self.vision.template_options
        if has_template and (self.task.is_causal or not self.task.known):
            chat = [
                *({"role": "system", "content": text} for text in system),
                *history,
                {"role": "user", "content": "\n\n".join(texts)},
                *({"role": "assistant", "content": text} for text in answer.values()),
            ]
            options = {name: row[name] for name in BESIDE_A_CHAT if name in row and name not in ("system", "history")}
            return options | {"messages": chat}
        if unread := [name for name in ("tools", "functions", "documents") if is_filled(row.get(name))]:
            raise PadkitError(f"Row {number} has `{unread[0]}`, which only a chat template prints. Remove the column.")
        earlier = [require_text(message["content"], "history", number) for message in history]
        answer_follows = self.task.is_causal or not self.task.known
        return {"prompt": "\n\n".join([*system, *earlier, *texts, *[""] * answer_follows])} | answer

    def _with_named_columns(self, row: Row, number: int) -> Row:
        """A shape's columns keep their own names, and the others take the usual ones."""
        for usual, own in (self.columns or {}).items():
            only_asked = self.use != "learn" and usual in _ANSWER_COLUMNS
            if own not in row and not (
                only_asked or "input_ids" in row or (usual in row and usual not in SHAPE_COLUMNS)
            ):
                raise PadkitError(f"{self._noun} {number} has no column `{own}`, only {list(row)}. Correct columns=.")
        return self._renamed(row, (self.columns or {}).keys() - SHAPE_COLUMNS)

    def _renamed(self, row: Row, usual: Container[str]) -> Row:
        names = {own: name for name, own in (self.columns or {}).items() if name in usual and own in row}
        return {name: cell for name, cell in row.items() if name not in names} | {names[own]: row[own] for own in names}

    def _others(self, row: Row, shape: Shape, encoded: Row) -> Row:
        """The columns that stay. What stands beside a mere prompt is no input to the model."""
        if self.use == "prompt" or (self.use == "run" and not shape.columns.keys() & {"completion", "target"}):
            return {name: row[name] for name in (ADAPTER_COLUMN,) if name in row}
        replaced = {
            *(column for part, column in shape.columns.items() if part not in shape.keeps),
            *(LABEL_NAMES if "labels" in encoded else ()),
        }
        return {name: cell for name, cell in row.items() if name not in replaced}

    def _is_speech(self, row: Row) -> bool:
        if "audio" in row and (self.speech.extractor is not None or "text" not in row):
            return "input_ids" not in row
        return ("input_values" in row or "input_features" in row) and "input_ids" not in row

    def _unknown_shape(self, row: Row, number: int) -> PadkitError:
        if "role" in row:
            return PadkitError(f"{self._noun} {number} is a single message. Pass a list of chats, even for one.")
        found = f"only the fields {list(row)}" if row else "no fields"
        cause = f"{self._noun} {number} has no `input_ids` and no text to make them from: it has {found}."
        return PadkitError(" ".join(filter(None, (cause, self.advice, _RAW_SHAPES))))

    @property
    def _noun(self) -> str:
        return "Row" if self.use == "learn" else "Prompt"


def _hold_flat_ids(rows: Sequence[Any]) -> bool:
    """The usual case, told quickly."""
    try:
        ids = [dict.__getitem__(row, "input_ids") for row in rows]
        return all(type(cell[0]) is int if type(cell) is list else cell.ndim == 1 and len(cell) for cell in ids)
    except (TypeError, LookupError, AttributeError):
        return False


def _hold_marks_or_nulls(rows: Sequence[Any]) -> bool:
    names = set[str]().union(*rows)
    return not ROW_MARKS.isdisjoint(names) or any(
        row.get(name, 0) is None for name in names & OPTIONAL_FIELDS for row in rows
    )


def _labels_its_ids(row: Row) -> bool:
    ids, labels = numbers_in(row.get("input_ids")), numbers_in(row.get("labels"))
    if ids is None or labels is None or ids.shape != labels.shape:
        return False
    return bool(((labels == ids) | (labels < 0)).all())


def _without_batch_axis(row: Row, *, but_images: bool = False) -> Row:
    """A tokenizer or processor that returns tensors gives a single example a first axis of size 1."""
    name = next((name for name in INPUT_NAMES if name in row), None)
    if name is None or is_single(row[name]) or len(row[name]) != 1:
        return row
    inputs = numbers_in(row[name])
    if inputs is None or inputs.ndim != (3 if name == "input_features" else 2):
        return row
    arrays = {name: numbers_in(cell) for name, cell in row.items() if not (but_images and is_image_field(name))}
    return row | {
        name: cell[0] for name, cell in arrays.items() if cell is not None and cell.ndim > 1 and len(cell) == 1
    }
