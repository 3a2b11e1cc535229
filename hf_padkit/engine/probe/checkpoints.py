"""What a tokenizer tells of its model: its checkpoint's config, if that is on disk, measured with a proxy model."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import try_to_load_from_cache

from hf_padkit.engine.probe.failures import suppress_lasting_errors
from hf_padkit.engine.probe.proxy_model import proxies_from, slimmed
from hf_padkit.models.isolation import quietly
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.rows.tokenizing import Tokenizer, text_part
from hf_padkit.tasks import UNKNOWN_TASK

Measure = Callable[[nn.Module], ModelRules]

_measured: dict[tuple[Path, int, Measure, str | None], ModelRules | None] = {}
"""The rules for each config file, time of its last change, measurement and head. No proxy model is kept."""


def checkpoint_rules(tokenizer: Tokenizer, measure: Measure, head: str | None = None) -> ModelRules | None:
    """Return the safe layouts of the tokenizer's checkpoint, or None where Transformers knows no such model.

    `head` is a key of Transformers' tables of models, such as "SEQUENCE_CLASSIFICATION", for a head other than the
    checkpoint's. The rules hold no task, vocabulary or limit, since whoever loads the model may change those.
    """
    tokenizer = text_part(tokenizer)
    if (path := _config_file_of(tokenizer)) is None:
        return None
    key = (path, path.stat().st_mtime_ns, measure, head)
    if key in _measured:
        rules = _measured[key]
    else:
        with quietly(), torch.inference_mode(False), torch.device("cpu"):
            rules = _rules_of(path, measure, head)
        if rules is None or rules.lasting:
            _measured[key] = rules
    return rules and _with_the_pad_id_of(tokenizer, rules)


def _config_file_of(tokenizer: Tokenizer) -> Path | None:
    name = getattr(tokenizer, "name_or_path", None)
    if not name:
        return None
    # The tokenizer's own files show the folder under any `cache_dir`, `revision` or `subfolder`.
    files = (tokenizer.init_kwargs.get(key) for key in ("tokenizer_file", "vocab_file"))
    for folder in (*(str(Path(file).parent) for file in files if isinstance(file, str)), str(name)):
        if config := _file_in(folder, "config.json"):
            return config
        if adapter := _file_in(folder, "adapter_config.json"):
            base = _settings_in(adapter).get("base_model_name_or_path")
            return _file_in(base, "config.json") if isinstance(base, str) else None
    return None


def _file_in(checkpoint: str, name: str) -> Path | None:
    """Look in a folder, or else in the Hub's cache on this disk."""
    with suppress(OSError, ValueError):
        path = Path(checkpoint, name) if Path(checkpoint).is_dir() else try_to_load_from_cache(checkpoint, name)
        if isinstance(path, str | Path) and Path(path).is_file():
            return Path(path).absolute()
    return None


def _settings_in(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(settings := json.loads(path.read_text(encoding="utf-8")), dict):
            return settings
    return {}


def _rules_of(path: Path, measure: Measure, head: str | None) -> ModelRules | None:
    config = kind = None
    with suppress_lasting_errors():  # a checkpoint's own code is never run
        config = transformers.CONFIG_MAPPING[_settings_in(path)["model_type"]].from_json_file(path)
        kind = _model_class(config, head)
    if config is None or kind is None:
        return None
    text_config = config.get_text_config()
    if lacks_a_pad_id := head is not None and getattr(text_config, "pad_token_id", None) is None:
        text_config.pad_token_id = 0  # whoever adds a head sets one
    if kind.config_class is type(text_config):  # the language model of one that also sees
        config = text_config
    rules = _of_the_first_proxy_that_runs(kind, config, measure) or _unmeasurable(kind, config)
    return replace(
        rules,
        name=f"{kind.__name__}, the model of this tokenizer's checkpoint,",
        task=UNKNOWN_TASK,
        vocab_size=None,
        hard_limit=None,
        pad_id=None if lacks_a_pad_id else rules.pad_id,
    )


def _of_the_first_proxy_that_runs(
    kind: type[PreTrainedModel], config: PreTrainedConfig, measure: Measure
) -> ModelRules | None:
    candidates = [(config, dict[int, int]())]
    with suppress_lasting_errors():
        candidates.insert(0, slimmed(config))
    for candidate, real_ids in candidates:
        for proxy in proxies_from(kind, candidate):
            if (rules := measure(proxy.eval())).measured:
                return _with_real_ids(rules, real_ids)
    return None


def _with_real_ids(rules: ModelRules, real_ids: dict[int, int]) -> ModelRules:
    verdicts = {
        name: replace(verdict, unsafe_tokens=tuple(real_ids.get(token, token) for token in verdict.unsafe_tokens))
        for name, verdict in rules.verdicts.items()
    }
    return replace(rules, verdicts=verdicts, pad_id=rules.pad_id and real_ids.get(rules.pad_id, rules.pad_id))


def _model_class(config: PreTrainedConfig, head: str | None) -> type[PreTrainedModel] | None:
    """Return the class with this head, or else the one that was saved, or else the likeliest."""
    usual = ["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"]
    if getattr(config, "is_encoder_decoder", False):
        head, usual = head or "SEQ_TO_SEQ_CAUSAL_LM", ["SPEECH_SEQ_2_SEQ", *usual]
    elif not getattr(config, "is_decoder", False):
        usual = ["MASKED_LM", *usual]

    def with_head(name: str) -> Any:
        return getattr(transformers, f"MODEL_FOR_{name}_MAPPING").get(type(config), None)

    saved = [getattr(transformers, name, None) for name in config.architectures or ()]
    found = [head and with_head(head), *saved, *map(with_head, usual)]
    return next((kind for kind in found if isinstance(kind, type) and issubclass(kind, PreTrainedModel)), None)


def _unmeasurable(kind: type[PreTrainedModel], config: PreTrainedConfig) -> ModelRules:
    return ModelRules(
        name=kind.__name__,
        task=UNKNOWN_TASK,
        encoder_decoder=bool(getattr(config, "is_encoder_decoder", False)),
        input_name=kind.main_input_name,
        attention=None,
        vocab_size=None,
        pad_id=None,
        length_faults=(),
        shifts_labels=False,
        output="other",
        verdicts={
            **dict.fromkeys(("equal", "right", "padded_targets"), Verdict()),
            **dict.fromkeys(("left", "flat"), Verdict("unknown", "no small model could be made from its config")),
        },
    )


def _with_the_pad_id_of(tokenizer: Tokenizer, rules: ModelRules) -> ModelRules:
    """A decoder that classifies looks for its pad id, which is often set to the tokenizer's once it is loaded."""
    pad_id = tokenizer.pad_token_id
    if rules.pad_id is None:
        return replace(rules, pad_id=tokenizer.eos_token_id if pad_id is None else pad_id)
    takes_any_filler_on_the_left = rules.left.safe and not rules.left.needs_pad_id
    if pad_id not in (None, rules.pad_id) and rules.right.needs_pad_id and takes_any_filler_on_the_left:
        reason = f"it looks for its pad id, which is {rules.pad_id} in its config and {pad_id} in the tokenizer"
        return rules.with_verdicts({"right": Verdict("pad_id_mismatch", reason)})
    return rules
