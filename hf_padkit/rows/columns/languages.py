"""A row's `src_lang` and `tgt_lang`, for tokenizers that mark the language of a text, as mBART's and NLLB's do."""

from copy import deepcopy
from dataclasses import dataclass, field
from threading import local

from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import Row
from hf_padkit.rows.tokenizing import Tokenizer, frame_of

LANGUAGE_COLUMNS = frozenset({"src_lang", "tgt_lang"})


@dataclass
class Languages:
    tokenizer: Tokenizer
    _copies: local = field(default_factory=local)
    """Each thread sets the languages on a copy of its own."""

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.tokenizer,)

    @property
    def are_known(self) -> bool:
        return hasattr(self.tokenizer, "src_lang")

    def tokenizer_for(self, row: Row, number: int) -> Tokenizer:
        """Return a tokenizer that is set to the row's languages, until the next call."""
        if not self.are_known or not any(row.get(name) for name in LANGUAGE_COLUMNS):
            return self.tokenizer
        if not hasattr(self._copies, "tokenizer"):
            self._copies.tokenizer = deepcopy(self.tokenizer)
        for name in ("tgt_lang", "src_lang"):
            if (code := row.get(name)) and not self._is_a_language(code):
                raise PadkitError(
                    f"Row {number}: `{name}` is {code!r:.60}, which the tokenizer does not know. Use one of its codes, "
                    f"such as {self.tokenizer.src_lang!r}."
                )
            setattr(self._copies.tokenizer, name, code or getattr(self.tokenizer, name, None))
        return self._copies.tokenizer

    def options_for(self, row: Row, number: int) -> Row:
        """Return the options of `generate` that make the answer begin as a target in the row's language does."""
        if not self.are_known or not row.get("tgt_lang"):
            return {}
        frame = frame_of(self.tokenizer_for(row, number), target=True)
        return (
            {"forced_bos_token_id": frame.opening[0]}
            if frame.opening
            else {"decoder_start_token_id": frame.closing[-1]}
        )

    def _is_a_language(self, code: object) -> bool:
        if not isinstance(code, str):
            return False
        in_the_table = code in (getattr(self.tokenizer, "lang_code_to_id", None) or ())
        return in_the_table or code in self.tokenizer.all_special_tokens
