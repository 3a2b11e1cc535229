"""Finds the special tokens that a strategy gets wrong inside a row.

RoBERTa gives its pad id no position, and ESM scales a row by its share of masks. Other rows can still be batched so.
"""

from dataclasses import replace

import numpy as np

from hf_padkit.engine.probe.failures import CannotRunError, suppress_lasting_errors
from hf_padkit.engine.probe.session import Probe
from hf_padkit.engine.strategies.strategy import Strategy
from hf_padkit.models.introspection import setting_of
from hf_padkit.models.model_rules import Verdict

_KINDS = ("pad_token_id", "mask_token_id", "bos_token_id", "eos_token_id")


def with_unsafe_tokens(probe: Probe, strategy: Strategy, verdict: Verdict) -> Verdict:
    """`verdict` is that of ordinary tokens. All special ones are tried at once, and one by one only if that fails."""
    if not (verdict.safe and probe.inputs.reads_text):
        return verdict
    known = (np.ravel(setting_of(probe.model, kind))[:1].tolist() for kind in _KINDS)
    size = probe.inputs.vocab_size or 0
    tokens = tuple(dict.fromkeys(one for own in known for one in own if isinstance(one, int) and 0 <= one < size))
    if not tokens or _is_right_with(tokens, probe, strategy, verdict):
        return verdict
    unsafe = tuple(token for token in tokens if not _is_right_with((token,), probe, strategy, verdict))
    return replace(verdict, unsafe_tokens=unsafe)


def _is_right_with(tokens: tuple[int, ...], probe: Probe, strategy: Strategy, verdict: Verdict) -> bool:
    """Both examples get the tokens, since a classifier may insist on equally many EOS tokens in all rows."""
    singles = probe.singles
    try:
        examples, reference = singles.with_tokens_inside(tokens)
    except CannotRunError:
        return True  # the model itself takes no such row
    with suppress_lasting_errors():
        rules = probe.rules.with_verdicts({strategy.name: verdict})
        results = singles.together(strategy, rules, examples).results[1:]
        if probe.rules.output == "other":
            results = [ours[: len(alone)] for ours, alone in zip(results, reference.results, strict=True)]
        return reference.agrees(results)
    return False
