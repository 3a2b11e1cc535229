"""Tiny random models of many architectures, with weights that do not hide leaks."""

import json
from copy import deepcopy
from functools import cache
from pathlib import Path

import torch
import transformers

CONFIGS = json.loads(Path(__file__).with_name("zoo_configs.json").read_text())
AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "seq_cls": "AutoModelForSequenceClassification",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "token_cls": "AutoModelForTokenClassification",
    "qa": "AutoModelForQuestionAnswering",
    "multiple_choice": "AutoModelForMultipleChoice",
    "base": "AutoModel",
}


def tiny_model(model_type, head="causal_lm", *, redraw=True, attention=None, seed=0, **changes):
    """A model in eval mode. Token ids 10 to 99 are ordinary; `changes` go to its config."""
    known = [CONFIGS.get(head, {}), CONFIGS["seq_cls"], *CONFIGS.values()]
    settings = next(configs[model_type] for configs in known if model_type in configs)
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(settings | changes))
    torch.manual_seed(seed)
    options = {"attn_implementation": attention} if attention else {}
    model = getattr(transformers, AUTO_CLASSES[head]).from_config(config, **options).float().eval()
    if hasattr(model, "set_default_language"):
        model.set_default_language(config.languages[0])
    return redrawn(model) if redraw else model


def shared_model(model_type, head="causal_lm"):
    """Return the one `tiny_model` of this kind, which padkit measures once for all tests. No test may change it.

    Tests of a first call, of the audit or of counts take a model of their own.
    """
    model, weights = _model_and_its_weights(model_type, head)
    is_as_built = not model.training and all(map(torch.equal, model.state_dict().values(), weights))
    assert is_as_built, f"An earlier test has changed the shared {model_type}. Give that test a tiny_model."
    return model


@cache
def _model_and_its_weights(model_type, head):
    model = tiny_model(model_type, head)
    if hasattr(model, "final_logits_bias"):  # a buffer, which `redrawn` leaves at zero
        model.final_logits_bias.normal_()
    return model, deepcopy(list(model.state_dict().values()))


@torch.no_grad()
def redrawn(model):
    """Stock initialisation starts biases, gates and the pad embedding at zero, which hides leaks."""
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        if weight.ndim > 1 and "norm" not in name.lower() and "A_log" not in name:
            weight.normal_(0, 0.2)
        else:
            weight.add_(torch.randn_like(weight) * 0.1)
    return model


def token_rows(lengths, seed=0, end=None):
    """Lists of ordinary token ids, each closed by `end` if given."""
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(10, 100, (length,), generator=generator).tolist() for length in lengths]
    return rows if end is None else [[*row[:-1], end] for row in rows]
