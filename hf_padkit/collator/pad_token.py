"""The explicit way to give a tokenizer a pad token."""

from torch import nn

from hf_padkit.errors import PadkitError
from hf_padkit.models import introspection
from hf_padkit.models.introspection import pad_id_of, vocab_size_of
from hf_padkit.rows.tokenizing import Tokenizer, text_part

_USUAL_PAD_TOKENS = ("<pad>", "[PAD]", "<|pad|>", "<|padding|>", "<|finetune_right_pad_id|>")


def ensure_pad_token(tokenizer: Tokenizer, model: nn.Module | None = None, *, pad_token: str | None = None) -> int:
    """Gives the tokenizer a pad token if it has none, tells the model of it, and returns its id.

    It takes the first that exists of: `pad_token`, the tokenizer's own, the one in the model's config, a pad token
    in the vocabulary, and the EOS. Failing all, it adds "<pad>". The embeddings grow if the id lies beyond them.

    Args:
        tokenizer: It is changed in place.
        model: Its config and generation config get the pad id.
        pad_token: The token to use, which is added if it is new.

    Returns:
        The pad id.

    Raises:
        PadkitError: If `tokenizer` is no tokenizer.

    Example:
        >>> ensure_pad_token(AutoTokenizer.from_pretrained("distilbert/distilgpt2"))
        50256
    """
    tokenizer = text_part(tokenizer)
    if tokenizer is None:
        raise PadkitError("ensure_pad_token takes a tokenizer or a processor first, and then the model.")
    if pad_token is not None or tokenizer.pad_token_id is None:
        tokenizer.add_special_tokens({"pad_token": pad_token or _existing_token(tokenizer, model) or "<pad>"})
    pad_id: int = tokenizer.pad_token_id
    if model is None:
        return pad_id
    core, size = introspection.core_of(model), vocab_size_of(model)
    if size is not None and pad_id >= size:
        core.resize_token_embeddings(max(len(tokenizer), pad_id + 1))
    config = introspection.config_of(model)
    parts = [getattr(config, name, None) for name in ("text_config", "encoder", "decoder")]
    for settings in (config, getattr(core, "generation_config", None), *parts):
        if settings is not None:
            settings.pad_token_id = pad_id
    return pad_id


def _existing_token(tokenizer: Tokenizer, model: nn.Module | None) -> str | None:
    # Naming an ordinary token as the pad would make it special, and change how texts are split and decoded.
    special = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items()}
    own = special.get(pad_id_of(model)) if model is not None else None
    usual = next((token for token in _USUAL_PAD_TOKENS if token in special.values()), None)
    return own or usual or tokenizer.eos_token
