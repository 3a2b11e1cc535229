"""`unpad` inside other libraries' loops. The oracle is each row alone, and the library where its padding is sound.

For the test on two processes this file starts itself, and `main` makes the assertions.
"""

import pickle
import warnings
from copy import deepcopy
from functools import partial

import pytest
import torch
from datasets import Dataset
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, logsigmoid, normalize
from transformers import DataCollatorForSeq2Seq, Trainer

from hf_padkit import PadkitError, PadkitWarning, check_consistency, explain, predict, unpad
from tests.support.counting import positions_embedded_by
from tests.support.processes import run_on_processes
from tests.support.training import (
    NO_DROPOUT,
    arguments,
    gradient_of,
    loss_of_one_batch,
    numeral_tokenizer,
    relative_error,
    steps_of,
)
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")

END = 2
PROMPTS, CHOSEN, REJECTED = token_rows([9, 3, 14]), token_rows([2, 7, 4], seed=1), token_rows([6, 1, 3], seed=2)
PAIRS = [[[*prompt, *answer, END] for answer in two] for prompt, *two in zip(PROMPTS, CHOSEN, REJECTED, strict=True)]
DISTINCT_TOKENS = len({tuple(row[: at + 1]) for pair in PAIRS for row in pair for at in range(len(row))})
ONE_STEP = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1, "bf16": False}


def text(ids):
    return " ".join(map(str, ids))


def preferences():
    columns = {"chosen": CHOSEN, "rejected": REJECTED}
    answers = {name: [f" {text(ids)} " for ids in rows] for name, rows in columns.items()}
    return Dataset.from_dict({"prompt": list(map(text, PROMPTS))} | answers)


def without_dropout(name, head="causal_lm", **changes):
    return tiny_model(name, head, **NO_DROPOUT.get(name, {}) | changes)


def logprobs_alone(model, row, start):
    logits = model(torch.tensor([row])).logits[0]
    return -cross_entropy(logits[start - 1 : -1], torch.tensor(row[start:]), reduction="none")


def assert_step(trainer, gradient, model, loss):
    model.zero_grad()
    loss.backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-4
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)


def padded_batch(rows, side="left"):
    collator = DataCollatorForSeq2Seq(tokenizer := numeral_tokenizer())
    tokenizer.padding_side = side
    return dict(collator([{"input_ids": row, "labels": row} for row in rows]))


@pytest.mark.parametrize(("name", "reference"), [("llama", "model"), ("gpt2", "model"), ("llama", "adapters off")])
def test_dpo(tmp_path, name, reference):
    from peft import LoraConfig, get_peft_model
    from trl import DPOConfig, DPOTrainer

    def policy():
        model = without_dropout(name)
        lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        return model if reference == "model" else get_peft_model(model, lora)

    def trainer():
        frozen = without_dropout(name, seed=1) if reference == "model" else None
        args = arguments(tmp_path, DPOConfig, activation_checkpointing=True, **ONE_STEP)
        made = DPOTrainer(policy(), frozen, args, train_dataset=preferences(), processing_class=numeral_tokenizer())
        if frozen is None:  # otherwise TRL's reference is a copy of the adapter that it was given
            made.model.delete_adapter("ref")
        return made

    ours = trainer()
    models = [model for model in (ours.model, ours.ref_model) if model is not None]
    unpad(ours)
    seen = list(map(positions_embedded_by, models))
    gradient = steps_of(ours)
    assert [size for sizes in seen for size in sizes] == [DISTINCT_TOKENS] * 2
    padded = 2 * len(PAIRS) * max(len(row) for pair in PAIRS for row in pair)
    assert [log["positions_saved"] for log in ours.state.log_history] == [1 - DISTINCT_TOKENS / padded] * 2
    assert relative_error(gradient, steps_of(trainer())) < 1e-4

    model, frozen = policy(), without_dropout(name, seed=int(reference == "model"))
    rewards = [
        (logprobs_alone(model, row, len(prompt)) - logprobs_alone(frozen, row, len(prompt))).sum()
        for prompt, pair in zip(PROMPTS, PAIRS, strict=True)
        for row in pair
    ]
    chosen, rejected = torch.stack(rewards).view(-1, 2).T
    assert_step(ours, gradient, model, -logsigmoid(ours.beta * (chosen - rejected)).mean())


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_reward_model(tmp_path, name):
    from trl import RewardConfig, RewardTrainer

    build = partial(without_dropout, name, "seq_cls", num_labels=1, pad_token_id=0)
    args = arguments(tmp_path, RewardConfig, **ONE_STEP)
    ours, stock = (RewardTrainer(build(), args, None, preferences(), None, numeral_tokenizer()) for _ in range(2))
    unpad(ours)
    seen = positions_embedded_by(ours.model)
    gradient = steps_of(ours)
    assert seen == [DISTINCT_TOKENS if name == "llama" else sum(len(row) for pair in PAIRS for row in pair)]
    assert relative_error(gradient, steps_of(stock)) < 1e-4

    model = build()
    chosen, rejected = torch.cat([model(torch.tensor([row])).logits for pair in PAIRS for row in pair]).view(-1, 2).T
    assert_step(ours, gradient, model, -logsigmoid(chosen - rejected).mean())


def grpo_trainer(folder, model, **options):
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions, **_):
        trainer.completions = completions
        return [float(at % 2) for at in range(len(completions))]

    sizes = ONE_STEP | {"per_device_train_batch_size": 6, "num_generations": 2, "max_completion_length": 4}
    prompts = preferences().select_columns("prompt")
    args = arguments(folder, GRPOConfig, **sizes, **options)
    trainer = GRPOTrainer(model, reward, args, prompts, processing_class=numeral_tokenizer())
    return trainer


@pytest.mark.parametrize(("name", "gap"), [("llama", 0), ("gpt2", 0), ("gpt2", 2)])
def test_grpo_log_probabilities(tmp_path, name, gap):
    """GRPO pads prompts on the left and passes no positions, so its own result for GPT-2 is not the row's."""
    trainer, model = grpo_trainer(tmp_path, without_dropout(name)), without_dropout(name)
    prompts = [prompt for prompt in PROMPTS for _ in range(2)]
    rows = [row for pair in PAIRS for row in pair]
    answers = [row[len(prompt) :] for prompt, row in zip(prompts, rows, strict=True)]
    left, right = padded_batch(prompts), padded_batch(answers, "right")
    between = torch.zeros(len(rows), gap, dtype=torch.int64)
    ids, mask = (torch.cat([left[key], between, right[key]], 1) for key in ("input_ids", "attention_mask"))
    real = right["attention_mask"].bool()

    def logprobs():
        return trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, real.shape[1])[0][real]

    stock = logprobs()
    unpad(trainer.model)
    seen = positions_embedded_by(trainer.model)
    ours = logprobs()
    alone = torch.cat([logprobs_alone(model, row, len(prompt)) for prompt, row in zip(prompts, rows, strict=True)])
    assert seen == [DISTINCT_TOKENS]
    torch.testing.assert_close(ours, alone, atol=1e-4, rtol=0)
    assert torch.allclose(stock, alone, atol=1e-4, rtol=0) == (name == "llama")
    ours.sum().backward()
    alone.sum().backward()
    assert relative_error(gradient_of(trainer.model), gradient_of(model)) < 1e-4


def test_the_fused_head_gets_no_column_of_the_prompts(tmp_path, monkeypatch):
    from trl.trainer import utils

    model, rows, apply = grpo_trainer(tmp_path, tiny_model("llama")).model, [], utils._ChunkedLogProbFunction.apply
    monkeypatch.setattr(
        utils._ChunkedLogProbFunction, "apply", lambda *given: rows.append(len(given[0])) or apply(*given)
    )
    batch = padded_batch(PROMPTS)
    batch["labels"] = batch["input_ids"].masked_fill(torch.arange(batch["input_ids"].shape[1]).flip(0) > 1, -100)
    expected = model(**batch, fused_lm_head=True)
    unpad(model)
    torch.testing.assert_close(dict(model(**batch, fused_lm_head=True)), dict(expected), atol=1e-4, rtol=0)
    assert rows[-1] == 2 * len(PROMPTS)


def test_a_whole_grpo_step_with_its_generation(tmp_path):
    stock = grpo_trainer(tmp_path, tiny_model("llama"))
    padded, expected = positions_embedded_by(stock.model), steps_of(stock)
    ours = grpo_trainer(tmp_path, tiny_model("llama"))
    unpad(ours, generate=False)
    seen = positions_embedded_by(ours.model)
    assert relative_error(steps_of(ours), expected) < 1e-4
    assert seen[-1] < padded[-1] / 2


@pytest.mark.filterwarnings("error::hf_padkit.PadkitWarning")
def test_grpo_takes_its_rollouts_from_the_engine(tmp_path):
    """With `top_k=1` the rollouts do not depend on the random numbers, which the engine draws in its own way."""
    trainers = [grpo_trainer(tmp_path, tiny_model("llama"), top_k=1) for _ in range(2)]
    unpad(trainers[1])
    padded, seen = (positions_embedded_by(one.model) for one in trainers)
    for trainer in trainers:
        steps_of(trainer)
    assert trainers[1].completions == trainers[0].completions
    assert sum(seen) < sum(padded) / 2


def distillation_trainer(folder, name="gpt2"):
    from trl import DistillationConfig, DistillationTrainer

    sizes = ONE_STEP | {"max_completion_length": 4, "top_k": 1, "beta": 0.0, "temperature": 1.0}
    teachers = {"a": without_dropout(name, seed=1), "b": without_dropout(name, seed=2)}
    prompts = preferences().select_columns("prompt").add_column("teacher_id", ["a", "a", "b"])
    args = arguments(folder, DistillationConfig, **sizes)
    return DistillationTrainer(without_dropout(name), teachers, args, prompts, processing_class=numeral_tokenizer())


@pytest.mark.newest
def test_distillation_from_teachers_in_a_dict(tmp_path, caplog):
    student, divergences = without_dropout("gpt2"), []
    for prompt, seed in zip(PROMPTS, (1, 1, 2), strict=True):
        ids = student.generate(torch.tensor([prompt]), max_new_tokens=4, eos_token_id=END)
        ours, theirs = (
            model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            for model in (student, without_dropout("gpt2", seed=seed))
        )
        divergences.append((theirs.exp() * (theirs - ours)).sum(-1))
    torch.cat(divergences).mean().backward()
    expected = gradient_of(student)
    assert relative_error(steps_of(distillation_trainer(tmp_path)), expected) > 1e-2
    ours = distillation_trainer(tmp_path)
    with unpad(ours):
        assert relative_error(steps_of(ours), expected) < 1e-4
    names = ["model", "teacher_models['a']", "teacher_models['b']"]
    assert [message.split(": ")[1] for message in caplog.messages if message.startswith("padkit")] == names
    assert list(explain(ours)) == names and all(each["share_prefixes"].available for each in explain(ours).values())
    assert not any("forward" in vars(model.base_model) for model in (ours.model, *ours.teacher_models.values()))


def test_a_reward_model_in_a_list_is_found_and_vllm_keeps_its_generation(tmp_path):
    trainer = grpo_trainer(tmp_path, tiny_model("llama"))
    trainer.reward_funcs.append(tiny_model("bert", "seq_cls", num_labels=1))
    trainer.use_vllm, batch = True, padded_batch(PROMPTS)
    assert list(explain(trainer)) == ["model", "reward_funcs[1]"]
    assert "vLLM" in explain(trainer)["model"]["continuous_batching"].reason
    seen = [positions_embedded_by(model) for model in (trainer.model, trainer.reward_funcs[1])]
    with unpad(trainer):
        trainer.model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=1)
        trainer.reward_funcs[1](batch["input_ids"], batch["attention_mask"])
    assert seen == [[batch["input_ids"].numel()], [sum(map(len, PROMPTS))]]


@pytest.mark.newest
@pytest.mark.parametrize("kind", ["grpo", "distillation"])
def test_the_checker_reads_a_trainer_that_generates(tmp_path, kind):
    trainer = distillation_trainer(tmp_path) if kind != "grpo" else grpo_trainer(tmp_path, without_dropout("gpt2"))
    examples, labels, _ = check_consistency(trainer).cases
    assert (examples.status, labels.status) == ("fail", "pass") and "unpad(trainer)" in examples.fix
    assert not hasattr(trainer, "completions") and trainer._buffered_inputs is None
    with unpad(trainer):
        assert [case.status for case in check_consistency(trainer).cases[:2]] == ["pass", "pass"]


@pytest.mark.pretrained
def test_expanded_queries_keep_their_vectors():
    library = pytest.importorskip("sentence_transformers", minversion="6")
    model = library.MultiVectorEncoder("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model[0].query_expansion = {"strategy": "fixed", "length": 16}
    queries = ["Low tide", "When does the ferry leave the harbour?"]
    expected = model.encode_query(queries)
    with unpad(model), warnings.catch_warnings(action="ignore", category=PadkitWarning):
        torch.testing.assert_close(model.encode_query(queries), expected, atol=1e-5, rtol=0)


def sentence_model(folder, name, pooling, side):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    without_dropout(name, "base").save_pretrained(folder)
    tokenizer = numeral_tokenizer()
    tokenizer.chat_template = None  # which the library would apply
    tokenizer.save_pretrained(folder)
    encoder = Transformer(str(folder), max_seq_length=64)
    encoder.tokenizer.padding_side = side
    modules = [encoder, Pooling(encoder.get_embedding_dimension(), pooling)]
    return library.SentenceTransformer(modules=modules, device="cpu")


@pytest.mark.parametrize(
    ("name", "pooling", "side"), [("bert", "mean", "right"), ("bert", "cls", "left"), ("gpt2", "lasttoken", "left")]
)
def test_sentence_transformers_encode(tmp_path, name, pooling, side):
    model, texts = sentence_model(tmp_path, name, pooling, side), list(map(text, PROMPTS))
    alone, stock = (model.encode(texts, batch_size=size, convert_to_tensor=True) for size in (1, 3))
    unpad(model)
    seen = positions_embedded_by(model[0].auto_model)
    torch.testing.assert_close(model.encode(texts, convert_to_tensor=True), alone, atol=1e-4, rtol=0)
    assert seen == [sum(map(len, PROMPTS))]
    assert torch.allclose(stock, alone, atol=1e-4, rtol=0) == (side == "right")


def test_sentence_transformers_step(tmp_path):
    build = partial(sentence_model, tmp_path / "model", "bert", "mean", "right")
    model = build()
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def trainer(model):
        data = Dataset.from_dict({"anchor": list(map(text, PROMPTS)), "positive": list(map(text, CHOSEN))})
        args = arguments(tmp_path, SentenceTransformerTrainingArguments, **ONE_STEP)
        return SentenceTransformerTrainer(model, args, data, loss=MultipleNegativesRankingLoss(model, scale=20))

    ours = trainer(build())
    unpad(ours)
    seen = positions_embedded_by(ours.model[0].auto_model)
    gradient = steps_of(ours)
    assert sum(seen) == sum(map(len, PROMPTS + CHOSEN))
    assert relative_error(gradient, steps_of(trainer(build()))) < 1e-4

    means = [model[0].auto_model(torch.tensor([row])).last_hidden_state.mean(1) for row in PROMPTS + CHOSEN]
    anchors, positives = normalize(torch.cat(means)).chunk(2)
    assert_step(ours, gradient, model, cross_entropy(20 * anchors @ positives.T, torch.arange(3)))


def test_copies_of_a_model_that_accelerate_has_wrapped_for_mixed_precision(tmp_path):
    model, batch = without_dropout("gpt2"), padded_batch(PROMPTS)
    stock, handle = model(**batch).logits, unpad(model)
    accelerator = Trainer(model, arguments(tmp_path, bf16=True)).accelerator
    model = accelerator.prepare(model)
    seen = positions_embedded_by(model)
    with torch.no_grad():
        assert model(**batch).logits.dtype == torch.float32
        copy = deepcopy(model)
        before = copy(**batch).logits
        model.transformer.ln_f.weight.neg_()
        assert torch.equal(copy(**batch).logits, before)
        model.transformer.ln_f.weight.neg_()
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    rows = [{"input_ids": row, "labels": row} for row in PROMPTS]
    assert model(**batch).loss.item() == pytest.approx(loss_of_one_batch(model, rows).item(), rel=1e-5)
    assert seen[:4] == [26, 42, 42, 26]
    model.transformer.wte._forward_pre_hooks.clear()
    assert torch.equal(pickle.loads(pickle.dumps(model))(**batch).logits, stock)
    handle.remove()
    assert torch.equal(model(**batch).logits, stock)


@pytest.mark.processes
@pytest.mark.slow
def test_two_processes():
    assert run_on_processes(2, __file__, timeout=180).stdout.count("finished in a world of 2") == 2


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def step_on_two_processes(rank, wrap, checkpointing, unpad_first):
    """One process has padding and a shared beginning, and the other has neither."""
    batches = [[*PAIRS[0], PROMPTS[1]], token_rows([6, 6], seed=5)]
    oracle, model = tiny_model("llama"), tiny_model("llama").train()
    losses = [loss_of_one_batch(oracle, [{"input_ids": row, "labels": row} for row in rows]) for rows in batches]
    torch.stack(losses).mean().backward()
    if unpad_first:
        unpad(model)
    if checkpointing == "torch":
        apply_activation_checkpointing(model, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    else:
        model.activation_checkpointing_enable()
    wrapped = wrap(model)
    unpad(wrapped)
    seen = positions_embedded_by(model)
    loss = wrapped(**padded_batch(batches[rank])).loss
    loss.backward()
    gradients = [weight.grad.full_tensor() if wrap is sharded else weight.grad for weight in model.parameters()]
    assert relative_error(torch.cat([one.flatten() for one in gradients]), gradient_of(oracle)) < 1e-4
    assert loss.item() == pytest.approx(losses[rank].item(), rel=1e-5)
    assert seen == [[12 + 16 - 9 + 3], [12]][rank]


def rows_that_need_separate_passes_are_refused_when_sharded():
    """Another process might need fewer passes, and would wait for ever."""
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = sharded(tiny_model("llama", rope_parameters=rope, max_position_embeddings=12))
    with unpad(model), pytest.raises(PadkitError, match="sharded"):
        model(**padded_batch(PROMPTS))


def main():
    warnings.simplefilter("error", PadkitWarning)
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    step_on_two_processes(rank, torch.nn.parallel.DistributedDataParallel, "transformers", unpad_first=False)
    step_on_two_processes(rank, sharded, "torch", unpad_first=True)
    step_on_two_processes(rank, sharded, "transformers", unpad_first=False)
    rows_that_need_separate_passes_are_refused_when_sharded()
    print(f"finished in a world of {torch.distributed.get_world_size()}", flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()


@pytest.mark.pretrained
@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_predict_gives_the_vectors_of_sentence_transformers(pooling):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    encoder = Transformer("sentence-transformers/all-MiniLM-L6-v2", max_seq_length=256)
    texts = ["Hi", "The tide came in late.", "Go on, said the keeper of the light. " * 40]
    modules = [encoder, Pooling(encoder.get_embedding_dimension(), pooling), Normalize()]
    theirs = library.SentenceTransformer(modules=modules, device="cpu").encode(texts, convert_to_tensor=True)
    cut = {"truncation": True, "max_input_length": encoder.max_seq_length}
    ours = predict(encoder.auto_model, encoder.tokenizer, texts, pooling=pooling, normalize=True, **cut)
    with pytest.raises(PadkitError, match="unpad"):
        predict(library.SentenceTransformer(modules=modules, device="cpu"), None, texts)
    torch.testing.assert_close(torch.stack(ours), theirs, atol=1e-5, rtol=0)
