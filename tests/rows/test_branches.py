"""Chats whose turns cannot stand in one sequence. The oracle is each turn as the last one of its chat, run alone."""

import copy
import re
from contextlib import suppress

import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, Trainer

from hf_padkit import PadkitError, PadkitTrainer, UnifiedCollator, encode, generate, score, sequence_lengths
from hf_padkit.rows.chats.markup import Markup
from tests.support.chat_templates import NAMES, assistant, call, labelled, result, tokenizer_for, user
from tests.support.counting import multiply_adds_of, positions_embedded_by
from tests.support.training import arguments, gradient_of, relative_error, steps_of
from tests.support.zoo import tiny_model

pytestmark = pytest.mark.newest
QWEN = tokenizer_for("qwen3")
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": {"properties": {}}}}]


def reasoning(turns, first=0):
    exchanges = (
        (user(f"Question {at}?"), assistant(f"Say {at}.", reasoning_content=f"Think {at}"))
        for at in range(first, first + turns)
    )
    return [message for exchange in exchanges for message in exchange]


CHATS = {
    "reasoning": reasoning(3),
    "ending with the user": [*reasoning(2), user("Thanks")],
    "plain": [{"role": "system", "content": "Rule"}, user("Ask"), assistant("Say"), user("More"), assistant("End")],
    "marked": [user("Ask"), assistant("Bad", weight=0), *reasoning(2)],
    "tools": [
        user("Ask"),
        call("look", {"at": "it"}, "", reasoning_content="Plan"),
        result("look", "Sun"),
        *reasoning(2)[1:],
    ],
}


def sequences_of(tokenizer, rows, **options):
    batch = UnifiedCollator(tokenizer, task="causal_lm", padding_side="right", **options)(rows)
    lengths = batch["attention_mask"].sum(1).tolist()
    return [
        (ids[:n], labels[:n])
        for ids, labels, n in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), lengths, strict=True)
    ]


def lessons(sequences):
    """Return each labelled token together with all that comes before it."""
    return sorted(tuple(ids[: at + 1]) for ids, labels in sequences for at, label in enumerate(labels) if label != -100)


def turns_alone(tokenizer, chat, tools=None):
    turns = [at for at, message in enumerate(chat) if message["role"] == "assistant" and message.get("weight", 1)]
    rows = encode([{"messages": chat[: at + 1], "tools": tools} for at in turns], tokenizer, train_on="last")
    return [(row["input_ids"], row["labels"]) for row in rows]


@pytest.mark.parametrize("name", NAMES)
def test_each_turn_is_learnt_after_the_context_that_it_has_at_inference(name):
    tokenizer = tokenizer_for(name)
    for kind, chat in CHATS.items():
        row = {"messages": chat, "tools": TOOLS if kind == "tools" else None}
        try:
            expected = lessons(turns_alone(tokenizer, chat, row["tools"]))
        except PadkitError:
            with suppress(PadkitError):  # a template may take the whole chat and refuse a part of it
                encode([row], tokenizer)
                assert kind in ("tools", "plain"), kind
            continue
        ours = lessons(sequences_of(tokenizer, encode([row], tokenizer)))
        if not Markup(tokenizer, {}).closes_turns:  # the next turn's opener is the stop token, which no last turn has
            ours = [lesson for lesson in ours if lesson in expected or lesson[-1] not in tokenizer.added_tokens_decoder]
        assert ours == expected, kind


def test_qwen3_learns_every_thought_and_stores_the_trunk_once():
    [row] = encode([{"messages": reasoning(3)}], QWEN)
    texts = [QWEN.decode([label for label in labels if label != -100]) for _, labels in sequences_of(QWEN, [row])]
    assert texts == [f"<think>\nThink {at}\n</think>\n\nSay {at}.<|im_end|>" for at in range(3)]
    assert row["input_ids"] == QWEN.apply_chat_template(reasoning(3))["input_ids"]
    assert len(row["branch_input_ids"]) == sum(len(QWEN.encode(text)) + 1 for text in texts[:2])
    assert sequences_of(QWEN, [{"messages": reasoning(3)}]) == sequences_of(QWEN, [row])


def test_a_long_chat_is_right_and_takes_linear_work(monkeypatch):
    chat = reasoning(40)
    assert lessons(sequences_of(QWEN, [{"messages": chat}])) == lessons(turns_alone(QWEN, chat))
    rendered, render = [], Markup._render
    monkeypatch.setattr(
        Markup, "_render", lambda self, chat, *rest: rendered.append(len(chat)) or render(self, chat, *rest)
    )
    work = []
    for turns in (25, 100):
        rendered.clear()
        [row] = encode([{"messages": reasoning(turns, first=100)}], QWEN)
        work.append((sum(rendered), sum(map(len, row.values()))))
    assert all(large < 4.4 * small for small, large in zip(*work, strict=True))


def test_a_template_that_counts_its_turns_is_rendered_whole():
    tokenizer = copy.deepcopy(QWEN)
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ loop.index if m.role == 'user' }}"
        "{{ m.reasoning_content if loop.last }}{{ m.content }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    assert lessons(sequences_of(tokenizer, [{"messages": (chat := reasoning(15))}])) == lessons(
        turns_alone(tokenizer, chat)
    )


def test_a_dataset_gets_the_columns_only_if_some_row_has_branches(monkeypatch):
    monkeypatch.setattr("hf_padkit.rows.encoding._BATCH_ROWS", 2)
    rows = [{"messages": reasoning(turns)} for turns in (1, 1, 1, 3)]
    assert encode(Dataset.from_list(rows[:3]), QWEN).column_names == ["input_ids", "attention_mask", "labels"]
    dataset, expected = encode(Dataset.from_list(rows), QWEN), sequences_of(QWEN, rows)
    streamed = encode(Dataset.from_list(rows).to_iterable_dataset(), QWEN)
    for encoded in (dataset, dataset.with_format("torch"), streamed):
        assert sequences_of(QWEN, list(encoded)) == expected
    lengths = [len(ids) for ids, _ in expected]
    assert (
        sequence_lengths(dataset).tolist()
        == sequence_lengths(list(dataset)).tolist()
        == [*lengths[:3], sum(lengths[3:])]
    )


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.filterwarnings("ignore:1 of 1 rows were cut")
def test_max_length_applies_to_each_branch(side):
    tokenizer, row = copy.deepcopy(QWEN), {"messages": reasoning(4)}
    tokenizer.truncation_side = side
    cut = slice(100) if side == "right" else slice(-100, None)
    expected = lessons((ids[cut], labels[cut]) for ids, labels in turns_alone(tokenizer, row["messages"]))
    assert lessons(sequences_of(tokenizer, encode([row], tokenizer, max_length=100))) == expected
    assert lessons(sequences_of(tokenizer, [row], max_length=100, truncation=True)) == expected


def test_a_row_that_was_changed_after_encode_is_refused():
    [row] = encode([{"messages": reasoning(2)}], QWEN)
    with pytest.raises(PadkitError, match="changed after encode"):
        sequences_of(QWEN, [row | {name: row[name][:-1] for name in ("input_ids", "attention_mask", "labels")}])


def model_for(name, **changes):
    return tiny_model(name, vocab_size=len(QWEN), max_position_embeddings=8192, **changes)


def logprobs_alone(model, chat):
    each = []
    for ids, labels in turns_alone(QWEN, chat):
        logprobs, labels = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1), torch.tensor(labels[1:])
        each.append(logprobs[labels != -100].gather(1, labels[labels != -100, None])[:, 0])
    return torch.cat(each)


TRAINING = [reasoning(12), [*reasoning(3, first=50), user("Thanks")], reasoning(1)]
ONE_STEP = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1}


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize(("kind", "encoded"), [(PadkitTrainer, False), (PadkitTrainer, True), (Trainer, True)])
def test_a_step_and_the_evaluation_are_those_of_the_turns_alone(tmp_path, name, kind, encoded):
    rows, oracle = Dataset.from_list([{"messages": chat} for chat in TRAINING]), model_for(name)
    rows = encode(rows, QWEN) if encoded else rows
    (loss := -torch.cat([logprobs_alone(oracle, chat) for chat in TRAINING]).mean()).backward()
    trainer = kind(model_for(name), arguments(tmp_path, **ONE_STEP), UnifiedCollator(QWEN), rows)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert relative_error(steps_of(trainer), gradient_of(oracle)) < 1e-4


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_step_computes_each_distinct_token_of_a_chat_once(tmp_path, name, dropout):
    chats = [reasoning(12, first=10 * number) for number in range(1, 4)]
    distinct = sum(
        len({tuple(ids[: at + 1]) for ids, _ in turns_alone(QWEN, chat) for at in range(len(ids))}) for chat in chats
    )

    def work(chats):
        model = get_peft_model(model_for(name), LoraConfig(target_modules=["q_proj"], lora_dropout=dropout))
        trainer = PadkitTrainer(
            model,
            arguments(tmp_path, **ONE_STEP),
            train_dataset=[{"messages": chat} for chat in chats],
            processing_class=QWEN,
        )
        return multiply_adds_of(trainer.train), model

    ours, model = work(chats)
    per_token = multiply_adds_of(lambda: model(torch.ones(1, 1, dtype=torch.int64)))
    assert ours <= 1.1 * distinct * per_token


def test_what_a_long_chat_keeps_for_the_backward_pass_is_linear(tmp_path):
    def kept(turns):
        model, sizes = model_for("llama"), {}
        trainer = PadkitTrainer(
            model,
            arguments(tmp_path, **ONE_STEP),
            train_dataset=[{"messages": reasoning(turns, 100)}],
            processing_class=QWEN,
        )
        seen = positions_embedded_by(model)

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            trainer.train()
        return sum(sizes.values()) / sum(seen), len(seen)

    (short, _), (long, passes) = kept(10), kept(60)
    assert passes == 1 and long < 1.2 * short


def test_score_and_generate():
    model, chat = model_for("llama"), reasoning(3)
    expected = logprobs_alone(model, chat)
    [encoded] = encode([{"messages": chat}], QWEN)
    for scored in score(model, QWEN, [chat, encoded]):
        torch.testing.assert_close(scored.token_logprobs, expected, atol=1e-4, rtol=0)
    answers = generate(model, QWEN, [chat[:-1], encoded], max_new_tokens=3)
    assert answers[0].token_ids == answers[1].token_ids


def test_a_collator_that_would_learn_one_branch_is_refused(tmp_path):
    rows = encode(Dataset.from_list([{"messages": reasoning(2)}]), QWEN)
    with pytest.raises(PadkitError, match="would learn only the last"):
        PadkitTrainer(model_for("llama"), arguments(tmp_path), DataCollatorForSeq2Seq(QWEN), rows).train()


PARTS = [
    "system",
    "thought",
    "early thought",
    "name",
    "key",
    "role",
    "call",
    "old call",
    "tools",
    "documents",
    "tail",
    "history",
]


def row_with(parts, form):
    """Return a chat row with a marker in each of these parts."""
    chat = [user("Mask"), assistant("Mone", **{"reasoning": "Mearly"} if "early thought" in parts else {})]
    chat += [{"role": "Mrole", "content": "Maside"}] if "role" in parts else []
    chat += [user("Mmore", **{key: f"M{key}" for key in parts & {"name", "key"}})]
    if "call" in parts:
        chat += [{"role": "tool_call", "content": '{"name": "Mcall", "arguments": {"at": "Margument"}}'}]
        chat += [{"role": "tool_response", "content": "Mresult"}]
    elif "old call" in parts:
        chat += [assistant("Mlook", function_call={"name": "Mcall", "arguments": '{"at": "Margument"}'})]
        chat += [{"role": "function", "content": "Mresult"}]
    chat += [assistant("Mtwo", **{"reasoning_content": "Mthought"} if "thought" in parts else {})]
    tail = [user("Mtail")] if "tail" in parts else []
    function = {"name": "Mtool", "description": "Mdescription", "parameters": {"type": "object", "properties": {}}}
    beside = {
        "system": "Msystem",
        "tools": [{"type": "function", "function": function}],
        "documents": [{"title": "Mtitle", "text": "Mdocument"}],
        "history": [["Mpast", "Mreply"]],
    }
    shapes = {
        "messages": {"messages": chat + tail},
        "conversations": {"conversations": [{"from": "human", "value": "Mask"}, *chat[1:], *tail]},
        "prompt": {"prompt": chat[:1], "completion": chat[1:]},
        "texts": {"prompt": "Mask", "completion": "Mone"},
        "instruction": {"instruction": "Mask", "input": "Mmore", "output": "Mone"},
    }
    return shapes[form] | {name: cell for name, cell in beside.items() if name in parts}


@pytest.mark.parametrize("first", range(8))
@settings(max_examples=120)
@given(data=st.data(), parts=st.sets(st.sampled_from(PARTS), max_size=3))
def test_every_marker_reaches_the_tokens_or_the_row_is_refused_with_one(first, data, parts):
    tokenizer = tokenizer_for(data.draw(st.sampled_from(NAMES[first::8])))
    row = row_with(parts, data.draw(st.sampled_from(["messages", "conversations", "prompt", "texts", "instruction"])))
    try:
        text = " ".join(tokenizer.decode(ids) for ids, _ in sequences_of(tokenizer, [row]))
    except PadkitError as error:
        assert re.search(r"M[a-z]{3}|template refuses|cannot be found", str(error)), error
    else:
        assert not [marker for marker in re.findall(r"M[a-z]+", str(row)) if marker.lower() not in text.lower()]


def test_other_names_for_roles_calls_and_tools_give_the_usual_tokens():
    tokenizer, function = tokenizer_for("qwen2_5"), {"name": "look", "arguments": {"at": "it"}}
    usual = [user("Ask"), assistant("Wait", tool_calls=[{"type": "function", "function": function}])]
    usual += [{"role": "tool", "content": "Sun"}, assistant("End")]
    by_roles = [{"role": "Human", "content": "Ask"}, {"role": "gpt", "content": "Wait"}]
    by_roles += [{"role": "tool_call", "content": function}, {"role": "tool_response", "content": "Sun"}, usual[-1]]
    older = [usual[0], assistant("Wait", function_call=function), {"role": "function", "content": "Sun"}, usual[-1]]
    rows = [
        {"messages": [{"role": "system", "content": "Rule"}, *usual], "tools": TOOLS},
        {"messages": by_roles, "tools": TOOLS, "system": "Rule"},
        {"messages": older, "functions": [TOOLS[0]["function"]], "system": "Rule"},
    ]
    first, *others = encode(rows, tokenizer)
    others += encode(
        [{"chat": usual, "sys": "Rule", "tools": TOOLS}], tokenizer, columns={"system": "sys", "messages": "chat"}
    )
    assert all(row["labels"] == first["labels"] and row["input_ids"] == first["input_ids"] for row in others)
    assert "look" in labelled(tokenizer, first)[0]
