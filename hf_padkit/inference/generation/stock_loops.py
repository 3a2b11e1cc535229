"""Generation by Transformers' own loops: for one prompt untouched, or for a batch with each prompt's own rules."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn
from transformers import LogitsProcessorList, MaxLengthCriteria, PreTrainedModel, StoppingCriteriaList

from hf_padkit.compat.transformers_internals import beam_search_of, sampling_loop_of
from hf_padkit.inference.generation.chooser import Chooser
from hf_padkit.inference.generation.options import Options
from hf_padkit.inference.generation.requests import Request
from hf_padkit.layout.record import Batch, Kind, Layout, as_tensors
from hf_padkit.models.anatomy import device_of, is_encoder_decoder, setting_of
from hf_padkit.models.probe.laboratory import quietly
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.models.restoring import keeping_rng, seed_rng
from hf_padkit.rows.fields import Row

Samples = list[list[int]]


def generate_alone(
    model: PreTrainedModel, row: Row, seed: int | None, options: Options, cut: int | None = None
) -> Samples:
    """The plain path that is always right: stock `generate` on one prompt, ended after `cut` tokens."""
    inputs = {name: torch.as_tensor(np.asarray(value)[None], device=device_of(model)) for name, value in row.items()}
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    arguments = inputs | options.arguments
    if cut is not None:
        arguments |= {"max_new_tokens": cut, "forced_eos_token_id": None}
    with ExitStack() as stack:
        if seed is not None:
            stack.enter_context(keeping_rng(model))
            seed_rng(model, seed)
        output = model.generate(**arguments)
    sequences = getattr(output, "sequences", output).tolist()
    start = len(row["input_ids"])
    if is_encoder_decoder(model):
        given = arguments["decoder_input_ids"][0].tolist() if "decoder_input_ids" in arguments else []
        start = len(given) + (sequences[0][: len(given)] != given or not given)
    if len(sequences) == 1:
        return [sequences[0][start:]]
    filler = options["pad_token_id"] if options["pad_token_id"] is not None else setting_of(model, "pad_token_id")
    return [_until_it_stopped(sequence, start, filler, options) for sequence in sequences]


def _until_it_stopped(sequence: list[int], start: int, filler: int | None, options: Options) -> list[int]:
    """Of several sequences that were returned together, the shorter ones are filled up."""
    ends, criteria = options.end_tokens, StoppingCriteriaList(options["stopping_criteria"] or [])
    for length in range(start + 1, len(sequence)):
        filled = set(sequence[length:]) <= {filler, *ends}
        if sequence[length - 1] in ends or (filled and criteria and criteria(torch.tensor([sequence[:length]]), None)):
            return sequence[start:length]
    return sequence[start:]


def generate_padded(
    model: PreTrainedModel, rules: ModelRules, requests: Sequence[Request], options: Options
) -> list[Samples]:
    """Stock `generate` on a padded batch, with its processors and criteria replaced by those of each prompt."""
    kind: Kind = rules.padded_kind() if rules.encoder_decoder else "left"
    layout = Layout.of(kind, [len(request.prompt) for request in requests])
    batch = {"input_ids": layout.place(np.concatenate([request.prompt for request in requests]), rules.filler(None))}
    batch |= rules.arguments(layout) if layout.has_padding else {"attention_mask": layout.real.astype(np.int64)}
    most = max(request.most_new_tokens for request in requests)

    def decode(core: nn.Module, input_ids: torch.Tensor, **arguments: object) -> list[Samples]:
        search = _search_beams if (requests[0].config.num_beams or 1) > 1 else _choose_tokens
        return search(core, requests, input_ids, arguments)

    with quietly():
        results: list[Samples] = model.generate(
            **as_tensors(batch, device_of(model)),
            **options.arguments | {"max_new_tokens": most},
            custom_generate=decode,
        )
    return results


def _choose_tokens(
    core: PreTrainedModel, requests: Sequence[Request], ids: torch.Tensor, arguments: Batch
) -> list[Samples]:
    chooser, rows, config = Chooser(requests, ids.device), list(range(len(ids))), arguments["generation_config"]

    def leave_one_choice(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if all(chooser.finished):  # on a GPU the loop learns of the end a step late
            return scores
        chosen = chooser.advance(scores, rows)
        return torch.zeros_like(scores).scatter_(1, chosen[:, None], 1)

    def finished(input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        return torch.tensor(chooser.finished, device=input_ids.device)

    config.do_sample = False
    arguments["logits_processor"] = LogitsProcessorList([leave_one_choice])
    arguments["stopping_criteria"] = StoppingCriteriaList([MaxLengthCriteria(config.max_length), finished])
    sampling_loop_of(core)(ids, **arguments)
    return chooser.results()


def _search_beams(
    core: PreTrainedModel, requests: Sequence[Request], ids: torch.Tensor, arguments: Batch
) -> list[Samples]:
    """All requests must allow the same number of new tokens, since the search ranks its beams by that."""
    width, config = ids.shape[1], arguments["generation_config"]

    def unpadded(input_ids: torch.Tensor) -> list[torch.Tensor]:
        beams = zip(requests, input_ids.chunk(len(requests)), strict=True)
        return [own[:, width - len(request.start) :] for request, own in beams]

    def process(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        parts = zip(requests, unpadded(input_ids), scores.chunk(len(requests)), strict=True)
        return torch.cat([request.processors(own, own_scores) for request, own, own_scores in parts])

    def finished(input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        return torch.cat(
            [request.criteria(own, None) for request, own in zip(requests, unpadded(input_ids), strict=True)]
        )

    config.return_dict_in_generate = True
    arguments["logits_processor"] = LogitsProcessorList([process] if requests[0].processors else [])
    arguments["stopping_criteria"] = StoppingCriteriaList([MaxLengthCriteria(config.max_length), finished])
    output = beam_search_of(core)(ids, **arguments)
    counts = (output.beam_indices >= 0).sum(1).tolist()
    sequences = [row[width : width + count] for row, count in zip(output.sequences.tolist(), counts, strict=True)]
    each = len(sequences) // len(requests)
    return [sequences[first : first + each] for first in range(0, len(sequences), each)]
