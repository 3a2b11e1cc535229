"""Loads tokenizers, configs and models by name, and explains in one line when that fails."""

from pathlib import Path
from typing import Any

from hf_padkit.cli.terminal import one_line
from hf_padkit.errors import PadkitError


def load_pretrained(auto_class: Any, name: str, *, what: str, trust_remote_code: bool = False, **options: Any) -> Any:
    """`auto_class.from_pretrained(name, **options)`. `what` names the thing in messages: "model", "tokenizer"."""
    try:
        # Left unset, trust_remote_code would ask a question on standard input, which may hold the data.
        return auto_class.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    except Exception as error:
        raise PadkitError(f"Cannot load the {what} '{name}': {_reason(error, name)}") from error


def load_tokenizer(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    tokenizer = load_pretrained(
        AutoTokenizer, name, what="tokenizer", revision=revision, trust_remote_code=trust_remote_code
    )
    # From a folder with only a config, Transformers builds a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise PadkitError(f"Cannot load the tokenizer '{name}': it has no vocabulary. Save the tokenizer there too.")
    return tokenizer


def _reason(error: BaseException, name: str) -> str:
    message = one_line(error)
    kinds = _kinds_in_chain(error)
    if "trust_remote_code" in message:
        return "it brings its own Python code. Read that code, then pass --trust-remote-code."
    if Path(name).is_dir():
        return message
    if Path(name).is_file():
        return "that is a file. Name the folder that `save_pretrained` wrote."
    if "GatedRepoError" in kinds:
        return "it is gated. Accept its terms on the Hub, then run `hf auth login`."
    if "RevisionNotFoundError" in kinds:
        return "the Hub has no such revision of it. Check --revision."
    if kinds & {"RepositoryNotFoundError", "HFValidationError"}:
        return "no folder or Hub repository has that name. Check the spelling; for a private one, run `hf auth login`."
    if kinds & {"LocalEntryNotFoundError", "OfflineModeIsEnabled"}:
        return "it is not a folder or in the cache, and the Hub did not supply it. Check the name and the connection."
    return message


def _kinds_in_chain(error: BaseException | None) -> set[str]:
    """Transformers wraps the Hub's telling exceptions in a plain OSError."""
    kinds = set()
    while error is not None:
        kinds.add(type(error).__name__)
        error = error.__cause__ or error.__context__
    return kinds
