"""Made tests/released/data. It runs on the released commit 63fee9a, and its output is never remade on a later one.

Copy this folder into a checkout of that commit, and run `python -m tests.released.freeze` there.
"""

import json
import pickle
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import islice
from pkgutil import resolve_name

import numpy as np
import torch
import transformers

from hf_padkit import LengthGroupedBatchSampler, LengthGroupedStream, UnifiedCollator, check_consistency, generate
from hf_padkit.rnn import SequenceCollator
from tests.released import observing
from tests.released.observing import DATA, LENGTHS, ROWS, TaggingCollator, TaggingSampler
from tests.support.collating import CLS, SEP, decoder_tokenizer, encoder_tokenizer
from tests.support.zoo import tiny_model, token_rows


def id_rows(*lengths, **fields):
    return [
        {"input_ids": ids} | {name: values[number] for name, values in fields.items()}
        for number, ids in enumerate(token_rows(lengths))
    ]


def collators():
    """By name, a collator and the lists of rows to call it on."""
    encoder, decoder = encoder_tokenizer(), decoder_tokenizer(frame="<s> $A")
    ids, equal = id_rows(3, 7, 5), id_rows(4, 4)
    texts = [{"text": "the cat sat"}, {"text": "yes"}]
    answers = [{"prompt": "the cat", "completion": " sat"}, {"prompt": "Answer:", "completion": " yes yes no"}]
    pairs = [
        {"text": "the cat", "text_pair": "sat on", "label": "good"},
        {"text": "a", "text_pair": "b", "label": "bad"},
    ]
    targets = id_rows(3, 6, labels=[[11, 12, 13, 1], [14, 1]])
    to_mask = [{"input_ids": [CLS, *range(10, 10 + length), SEP]} for length in (30, 12)]
    clips = [np.sin(np.arange(size, dtype=np.float32)).tolist() for size in (40, 25)]
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    classes = {"id2label": {0: "bad", 1: "fair", 2: "good"}, "label2id": {"bad": 0, "fair": 1, "good": 2}}
    gpt2, llama = tiny_model("gpt2", vocab_size=len(decoder)), tiny_model("llama")
    sizes = transformers.MBartConfig(vocab_size=100, d_model=16, encoder_layers=1, decoder_layers=1)
    mbart = transformers.MBartForConditionalGeneration(sizes).eval()
    options = {"padding": "max_length", "max_length": 6, "truncation": True, "label_pad_token_id": -1}
    options |= {"pad_values": {"weights": 9}, "return_tensors": "np", "task": "token_classification"}
    tagged = id_rows(3, 8, labels=[[1] * 3, [2] * 8], weights=[[4] * 3, [5] * 8])
    return {
        "plain": (UnifiedCollator(encoder), [ids, texts]),
        "options": (UnifiedCollator(encoder, **options), [tagged]),
        "causal": (UnifiedCollator(decoder, task="causal_lm", pad_to_multiple_of=4), [ids, texts, answers]),
        "causal_model": (UnifiedCollator(decoder, model=gpt2), [ids, answers, id_rows(3, 5000)]),
        "left": (UnifiedCollator(encoder_tokenizer(cls_token=None, padding_side="left")), [ids]),
        "left_model": (UnifiedCollator(None, model=gpt2, padding_side="left"), [ids]),
        "left_unsafe": (UnifiedCollator(None, model=tiny_model("rwkv"), padding_side="left"), [equal, ids]),
        "padding_free": (UnifiedCollator(None, task="causal_lm", padding_free=True), [ids]),
        "padding_free_model": (UnifiedCollator(None, model=llama, padding_free=True), [ids]),
        "seq2seq": (UnifiedCollator(encoder, task="seq2seq"), [targets]),
        "seq2seq_model": (
            UnifiedCollator(None, model=tiny_model("t5", "seq2seq", decoder_start_token_id=0)),
            [targets],
        ),
        "seq2seq_own_shift": (UnifiedCollator(None, model=mbart), [targets]),
        "classifier": (
            UnifiedCollator(encoder, model=tiny_model("bert", "seq_cls", **classes), max_length=9, truncation=True),
            [pairs, id_rows(3, 5, label=[2, 0]), id_rows(3, label=["unheard of"])],
        ),
        "masked_lm": (UnifiedCollator(encoder, task="masked_lm", seed=3, mlm_probability=0.3), [to_mask, to_mask]),
        "masked_lm_model": (UnifiedCollator(encoder, model=tiny_model("roberta", "masked_lm"), seed=3), [to_mask]),
        "length_faults": (
            UnifiedCollator(None, model=tiny_model("llama", rope_parameters=rope, max_position_embeddings=32)),
            [id_rows(6, 32), id_rows(6, 33), id_rows(40, 40)],
        ),
        "speech": (
            UnifiedCollator(transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True, do_normalize=False)),
            [[{"audio": {"array": clip, "sampling_rate": 16000}, "label": 1} for clip in clips]],
        ),
        "subclass": (TaggingCollator(encoder, tag=41, pad_to_multiple_of=8), [ids]),
        "rnn": (SequenceCollator(), [[[[1, 2, 3], 0], [[4], 1]]]),
        "rnn_options": (
            SequenceCollator(
                pad_value=-1, label_pad_value=7, max_length=2, truncation=True, packed=True, label_key="marks"
            ),
            [[{"x": [0.5], "marks": [1]}, {"x": [1.0, 2.0, 3.0], "marks": [0, 1, 0]}]],
        ),
    }


def interrupted(**options):
    sampler = LengthGroupedBatchSampler(LENGTHS, **options)
    sampler.set_epoch(1)
    list(islice(sampler, 4))
    return sampler


def samplers_and_streams():
    resuming = LengthGroupedBatchSampler(LENGTHS, batch_size=4, num_replicas=3, rank=2)
    resuming.load_state_dict(interrupted(batch_size=4, num_replicas=2, rank=0).state_dict())
    stream = LengthGroupedStream(ROWS, max_batch_tokens=96, buffer_size=20, seed=2, num_replicas=2, rank=1)
    stream.set_epoch(1)
    list(stream)
    return {
        "sampler": LengthGroupedBatchSampler(LENGTHS, batch_size=5, seed=2, drop_last=True),
        "sampler_interrupted": interrupted(max_batch_tokens=96, padding_free=True, pad_to_multiple_of=8),
        "sampler_resuming": resuming,
        "sampler_with_draws": interrupted(batch_size=5, sampler=observing.weighted_draws()),
        "sampler_subclass": TaggingSampler(LENGTHS, tag=41, batch_size=5, shuffle=False),
        "stream": LengthGroupedStream(ROWS, batch_size=5, column="input_ids"),
        "stream_used": stream,
    }


def save(name, cases):
    """One case to a line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in cases.items()]
    (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def dump(name, value):
    (DATA / "pickles" / f"{name}.pkl").write_bytes(pickle.dumps(value))


def save_results():
    """What calls return, pickled beside the same as plain values."""
    model = transformers.AutoModelForCausalLM.from_pretrained(DATA / "model")
    generations = generate(model, None, token_rows((3, 7, 5)), max_new_tokens=3)
    report = replace(check_consistency(model), model="model")
    plain = {"generations": list(map(asdict, generations)), "report": report.to_dict()}
    (DATA / "results.pkl").write_bytes(pickle.dumps((generations, report, plain)))


def main():
    assert find_spec("hf_padkit.data").origin, "This is not the released commit."
    (DATA / "pickles").mkdir(parents=True, exist_ok=True)
    # The weights are kept, since what a seed draws for them changes with Transformers' initialisation.
    tiny_model("gpt2", n_embd=16, n_head=2, n_layer=2, n_positions=128).save_pretrained(DATA / "model")
    (DATA / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))

    save("signatures", {name: observing.parameters_of(resolve_name(name)) for name in observing.public_names()})
    save("flags", {command: observing.flags_of(command) for command in ("", *observing.COMMANDS)})
    save("reports", {command: observing.report_of(command) for command in observing.COMMANDS})
    save("seeded", {name: observe() for name, observe in observing.SEEDED.items()})

    cases = {}
    for name, (collator, batches) in collators().items():
        # A used collator holds cached members, and its masks are in mid-stream.
        for label in (name, f"{name}_used") if isinstance(collator, UnifiedCollator) else (name,):
            dump(label, collator)
            cases[label] = {"rows": batches, "batches": observing.collated(collator, batches)}
    save("collators", cases)

    cases = {}
    for name, batches in samplers_and_streams().items():
        dump(name, batches)
        place = {"state": batches.state_dict(), "length": len(batches)} if name.startswith("sampler") else {}
        cases[name] = place | {"epochs": observing.two_epochs(batches)}
    save("samplers", cases)

    options = {"max_batch_tokens": 96, "seed": 2}
    state, rests = interrupted(**options).state_dict(), {}
    for ranks in (1, 2):
        sampler = LengthGroupedBatchSampler(LENGTHS, **options, num_replicas=ranks)
        sampler.load_state_dict(state)
        rests[ranks] = list(sampler)
    save("sampler_state", {"options": options, "state": state, "rest_by_ranks": rests})
    save_results()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
