"""Holds one architecture to the promise. Batches here are built by hand, and the oracle is each example alone."""

import warnings
from dataclasses import dataclass, field
from functools import partial

import torch

from hf_padkit import PadkitError, UnifiedCollator, explain, generate, left_pad, predict, score
from hf_padkit.engine.probe.cache import rules_for
from tests.support.counting import multiply_adds_of
from tests.support.zoo import tiny_model, token_rows

TOLERANCE = 1e-3  # passes reach 1e-4 on these models, and the smallest real fault is 4e-2
LENGTHS = (5, 18, 9, 9, 4)


@dataclass
class Trial:
    offered: dict = field(default_factory=dict)
    problems: list = field(default_factory=list)
    generation: str = ""
    savings: dict = field(default_factory=dict)


def run_trial(model_type, head):
    model, trial = tiny_model(model_type, head), Trial()
    config = model.config
    encoder_decoder = config.is_encoder_decoder and head != "causal_lm"
    end = config.get_text_config().eos_token_id if encoder_decoder and head == "seq_cls" else None
    rows = [{"input_ids": ids} for ids in token_rows(LENGTHS, seed=1, end=end)]
    if encoder_decoder and head == "seq2seq":
        for row, target in zip(rows, token_rows((3, 6, 2, 6, 4), seed=2), strict=True):
            row["decoder_input_ids"] = target
    alone = [_logits(model, {name: torch.tensor([value]) for name, value in _masked(row).items()})[0] for row in rows]

    def compare(what, results):
        for number, (result, expected) in enumerate(zip(results, alone, strict=True)):
            if result.shape != expected.shape or not torch.allclose(result, expected, atol=TOLERANCE, rtol=0):
                return trial.problems.append(f"{what}: row {number} differs from its single run")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compare("predict", predict(model, None, rows))
        # Targets of one length, so that each side is judged by the padding of the inputs alone.
        if "decoder_input_ids" in rows[0]:
            rows = [row | {"decoder_input_ids": rows[0]["decoder_input_ids"]} for row in rows]
            alone = [_logits(model, {k: torch.tensor([v]) for k, v in _masked(row).items()})[0] for row in rows]
        makers = {
            "right": lambda: UnifiedCollator(None, model=model, padding_side="right")(_labelled(rows, head)),
            "left": lambda: _padded_on_the_left(model, rows, head),
            "flat": lambda: UnifiedCollator(None, model=model, padding_free=True)(_labelled(rows, head)),
        }
        for kind, make in makers.items():
            try:
                batch = {name: value for name, value in make().items() if name != "labels"}
            except PadkitError as error:
                cause = rules_for(model).verdict(kind).cause
                trial.offered[kind] = str(cause)
                if cause is None or cause not in str(error):
                    trial.problems.append(f"{kind}: refused without its cause: {error}")
                continue
            trial.offered[kind] = "yes"
            compare(kind, _cut(_logits(model, batch), kind, alone))
        if trial.offered["flat"] != "yes" and rules_for(model).flat_on_padkit.safe:
            trial.offered["flat"] = "with padkit attention"
        trial.problems += [f"{kind}: works but is refused" for kind in _working_by_hand(model, rows, alone, trial)]
        if head in ("causal_lm", "seq2seq"):
            _try_generate(model, [row["input_ids"] for row in rows], encoder_decoder, trial)
        _try_savings(model, head, rows, trial)
        if "audit found" in str(rules_for(model, ()).verdicts):
            trial.problems.append(f"an audit raised a false alarm: {explain(model)}")
    return trial


def savings_of(model, trial):
    """Gives what `explain` says, in a word for each saving."""
    explanation, ways = (
        explain(model),
        {"padding-free": "flat row", "tree": "tree", "cache": "cache", "token-wise": "compact"},
    )
    cells = {name: "yes" if saving.available else "no" for name, saving in explanation.items()}
    for name in ("skip_padding", "share_prefixes"):
        if explanation[name].available:
            cells[name] = next(word for mark, word in ways.items() if mark in explanation[name].reason)
    return cells | ({} if trial.generation == "yes" else {"continuous_batching": trial.generation})


def _try_savings(model, head, rows, trial):
    """A saving that `explain` promises is counted too. "partly" marks one that reaches under 80% of the products."""
    trial.savings = savings = savings_of(model, trial)

    def each_alone(rows):
        return [
            _logits(model, {name: torch.tensor([value]) for name, value in _masked(row).items()})[0] for row in rows
        ]

    if savings["skip_padding"] != "no":
        uneven = [rows[1], rows[4], rows[0]]
        needed, computed = (
            multiply_adds_of(partial(run, uneven)) for run in (each_alone, partial(predict, model, None))
        )
        savings["skip_padding"] += "" if needed >= 0.8 * computed else ", partly"
    if head == "masked_lm" or (head == "seq_cls" and model.config.is_encoder_decoder):
        return
    stem, *ends = token_rows((36, 2, 5, 3, 1, 4), seed=3)
    rows = [{"input_ids": ids} for ids in (*(stem + end for end in ends[:4]), stem[:4] + ends[4])]
    if head == "seq2seq" and model.config.is_encoder_decoder:
        rows = [{"input_ids": stem[: 36 if at else 7], "decoder_input_ids": [11, *end]} for at, end in enumerate(ends)]
    alone, results = each_alone(rows), []
    computed = multiply_adds_of(lambda: results.extend(predict(model, None, rows)))
    if not all(torch.allclose(*pair, atol=TOLERANCE, rtol=0) for pair in zip(results, alone, strict=True)):
        trial.problems.append("predict differs from the single runs on rows that begin alike")
    if savings["share_prefixes"] != "no" and computed > 0.7 * multiply_adds_of(partial(each_alone, rows)):
        savings["share_prefixes"] += ", partly"
    if head == "causal_lm" and rules_for(model, ()).task.generates:  # XLM loads as a causal LM, and is a masked one
        for row, logits, result in zip(rows, alone, score(model, None, rows), strict=True):
            expected = logits.log_softmax(-1)[range(len(logits) - 1), row["input_ids"][1:]]
            if not torch.allclose(result.token_logprobs, expected, atol=TOLERANCE, rtol=0):
                trial.problems.append("score differs from the single runs")


def _masked(row):
    return row | {"attention_mask": [1] * len(row["input_ids"])}


def _padded_on_the_left(model, rows, head):
    """`left_pad` would move a source's padding to the right, and refuses a model whose `generate` reads it."""
    reads_it = model.can_generate() and model.config.model_type in ("xlnet", "xlm", "flaubert")
    if head == "seq2seq" or model.config.is_encoder_decoder or reads_it:
        return UnifiedCollator(None, model=model, padding_side="left")(_labelled(rows, head))
    return left_pad(None, rows, model=model)


def _labelled(rows, head):
    """Labels of their own keep the collator from masking tokens."""
    return [row | {"labels": row["input_ids"]} for row in rows] if head in ("masked_lm", "causal_lm") else rows


@torch.no_grad()
def _logits(model, batch):
    return model(**batch).logits


def _cut(logits, kind, alone):
    if len({result.shape for result in alone}) == 1:
        return list(logits)
    if kind == "flat":
        return logits[0].split(LENGTHS)
    return [row[:length] if kind == "right" else row[-length:] for row, length in zip(logits, LENGTHS, strict=True)]


def _working_by_hand(model, rows, alone, trial):
    """The refused layouts for which one of the usual recipes works after all."""
    pad, width = getattr(model.config.get_text_config(), "pad_token_id", None) or 0, max(LENGTHS)
    targets = {name: torch.tensor([row[name] for row in rows]) for name in rows[0] if name != "input_ids"}
    tokens = [token for row in rows for token in row["input_ids"]]
    for kind in (kind for kind, state in trial.offered.items() if state != "yes"):
        if kind == "flat":
            ids = torch.tensor([tokens])
            positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
            batches = [{"input_ids": ids, "position_ids": positions, "use_cache": False}]
        else:
            mask = torch.arange(width) < torch.tensor(LENGTHS)[:, None]
            mask = mask if kind == "right" else mask.flip(1)
            ids = torch.full(mask.shape, pad).masked_scatter(mask, torch.tensor(tokens))
            batch = {"input_ids": ids, "attention_mask": mask.long(), **targets}
            batches = [batch, batch | {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}]
        for batch in batches:
            try:
                pairs = list(zip(_cut(_logits(model, batch), kind, alone), alone, strict=True))
            except Exception:
                continue
            if all(ours.shape == theirs.shape and (ours - theirs).abs().max() < TOLERANCE for ours, theirs in pairs):
                yield kind
                break


def _try_generate(model, prompts, encoder_decoder, trial):
    options = {"max_new_tokens": 6, "do_sample": False, "num_beams": 1}
    try:
        inputs = [{name: torch.tensor([value]) for name, value in _masked({"input_ids": p}).items()} for p in prompts]
        outputs = [model.generate(**one, **options)[0].tolist() for one in inputs]
    except Exception:
        trial.generation = "fails alone"
        return
    expected = [ids[1 if encoder_decoder else len(prompt) :] for ids, prompt in zip(outputs, prompts, strict=True)]
    trial.generation = "yes"
    if [result.token_ids for result in generate(model, None, prompts, **options)] != expected:
        trial.problems.append("generate differs from the single runs")
