"""Labels under every template in TRL. The oracle plants a word in each message, and knows each family's stop tokens."""

import json
import re
from itertools import groupby

import numpy as np
import pytest

from hf_padkit import PadkitError, encode
from hf_padkit.rows.branches import each_branch
from tests.support.chat_templates import (
    EOS,
    NAMES,
    assistant,
    call,
    labelled,
    result,
    tokenizer_for,
    tokenizer_with,
    user,
)

# The longest beginning of a template's name decides.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|end|>", "<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "lfm2": ["<|im_end|>"],
    "lfm3": ["<|im_end|>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava": ["</s>"],
    "minicpm": ["<|im_end|>"],
    "mistral": [EOS],
    "muse": ["<|eot|>"],
    "nemotron": ["<|im_end|>"],
    "olmo3": ["<|im_end|>", EOS],
    "phi3": ["<|end|>"],
    "phi4": ["<|im_end|>"],
    "phi4_mini": ["<|end|>"],
    "qwen": ["<|im_end|>"],
    "smollm": ["<|im_end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "tinyllama": [EOS],
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Xtool", "parameters": SCHEMA}}]
# Words with an L are to get labels, and those with an X are not. R is for reasoning that a later turn may erase.
CHATS = {
    "plain": [user("Xask"), assistant("Lsay")],
    "turns": [
        user("Xask"),
        assistant("Xbad", weight=0),
        user("Xmore"),
        assistant("Lsay"),
        user("Xlast"),
        assistant("Lend"),
    ],
    "system": [{"role": "system", "content": "Xrule"}, user("Xask"), assistant("Lsay"), user("Xmore")],
    "reasoning": [
        user("Xask"),
        assistant("Lsay", reasoning_content="Rearly"),
        user("Xmore"),
        assistant("Lend", reasoning_content="Lthought"),
    ],
    "inline reasoning": [
        user("Xask"),
        assistant("<think>\nRearly\n</think>\n\nLsay"),
        user("Xmore"),
        assistant("<think>\nLthought\n</think>\n\nLend"),
    ],
    "a call with a text": [
        user("Xask"),
        call("look", {"city": "Loslo"}, "Lwait"),
        result("look", "Xsun"),
        assistant("Lend"),
    ],
    "two calls": [
        user("Xask"),
        call("look", {"city": "Loslo"}),
        result("look", "Xsun"),
        call("peek", {"city": "Lrome"}, reasoning_content="Rearly"),
        result("peek", "Xrain"),
        assistant("Lsay"),
        user("Xmore"),
        assistant("Lend"),
    ],
    "a call at the end": [user("Xask"), call("look", {"city": "Loslo"}, "")],
}
WORD = re.compile(r"[LXR](?:ask|say|bad|more|last|end|rule|early|thought|oslo|rome|wait|sun|rain|tool)")


def forms(chat):
    """The chat as it is, then as a user would mend it for a template that refuses it."""
    filled = [message | {"content": message["content"] or ""} for message in chat]
    yield from (chat, filled)
    yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in filled]
    for messages in json.loads(json.dumps([chat, filled])):
        for function in (one["function"] for message in messages for one in message.get("tool_calls", ())):
            function["arguments"] = json.dumps(function["arguments"])
        yield messages


def accepted(tokenizer, chat, tools):
    for messages in forms(chat):
        try:
            text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except Exception:
            continue
        if "Xask" in text:
            return messages, text
    return None, None


@pytest.mark.newest
@pytest.mark.parametrize("name", NAMES)
def test_labels_hold_what_the_model_must_produce(name, missing_from_a_table):
    stops = stops_of(name, tokenizer_for(name))
    check_labels(name, tokenizer_for(name), stops)
    if not stops:
        missing_from_a_table(f"Add the stop tokens of {name} to STOPS. Every other check has passed.")


@pytest.mark.parametrize("name", ["unheard_of", "qwen99"])
def test_a_new_template_gets_the_checks_that_need_no_table(name, monkeypatch):
    tokenizer = tokenizer_with(
        "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|over|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    assert not stops_of(name, tokenizer)
    check_labels(name, tokenizer, stops=())

    def without_the_last_label(*given, encode=encode):
        return [row | {"labels": [*row["labels"][:-1], -100]} for row in encode(*given)]

    monkeypatch.setitem(globals(), "encode", without_the_last_label)
    with pytest.raises(AssertionError, match="never learns to stop"):
        check_labels(name, tokenizer, stops=())


def stops_of(name, tokenizer):
    """Return the family's stop tokens, or none if the family is new or this member of it ends its turns otherwise."""
    family = max((family for family in STOPS if name.startswith(family)), key=len, default=None)
    stops = tuple(STOPS.get(family, ()))
    text = accepted(tokenizer, CHATS["turns"], None)[1] or ""
    return stops if any(stop in text.partition("Lsay")[2].partition("Xlast")[0] for stop in stops) else ()


def check_labels(name, tokenizer, stops):
    for kind, chat in CHATS.items():
        tools = TOOLS if "call" in kind else None
        messages, text = accepted(tokenizer, chat, tools)
        if messages is None:
            assert kind != "plain"
            with pytest.raises(PadkitError, match="Row 0: the chat template refuses"):
                encode([{"messages": chat, "tools": tools}], tokenizer)
            continue
        # Only the last turn stands in the whole chat as it does at inference. test_branches.py has the others.
        last = max(at for at, message in enumerate(chat) if message["role"] == "assistant")
        chat = chat[: last + 1]
        messages, text = accepted(tokenizer, chat, tools)
        try:
            [row] = encode([{"messages": chat, "tools": tools}], tokenizer)
        except PadkitError as error:
            named = set(WORD.findall(str(error)))
            assert "drops" in str(error) and named and not named <= set(WORD.findall(text)), (kind, error)
            continue
        if kind == "system" and "Xrule" not in text:  # Mistral's prints it only in a chat that ends with the user
            prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
            assert row["input_ids"][: len(prompt)] == prompt
        else:
            assert row["input_ids"] == tokenizer.apply_chat_template(messages, tools=tools)["input_ids"], kind
        pairs = groupby(zip(row["input_ids"], row["labels"], strict=True), key=lambda pair: pair[1] != -100)
        runs = [(has_label, tokenizer.decode([token for token, _ in run])) for has_label, run in pairs]
        spans = [run for has_label, run in runs if has_label]

        learnt = " ".join(span for branch in each_branch(row, 0) for span in labelled(tokenizer, branch))
        assert sorted(WORD.findall(learnt)) == sorted(word for word in WORD.findall(str(chat)) if word[0] != "X"), kind

        markers = tuple(tokenizer.get_added_vocab())
        if kind == "plain" and any(marker in text.partition("Lsay")[2] for marker in markers):
            assert spans[-1].endswith(markers), ("the model never learns to stop", spans)
        for at, (has_label, run) in enumerate(runs):
            never_closed = name.startswith("glm") and at == len(runs) - 1
            # This template puts a call's text after the result, and opens the next turn without closing it.
            left_open = name.startswith("diffusion_gemma") and run == "Lwait"
            # lfm2_2_5_vl_v2 writes no stop token after a call that has no content.
            left_open |= (
                name.startswith("lfm")
                and "<|tool_call_end|><|im_end|>" not in text
                and "Lwait" not in text
                and run.endswith("<|tool_call_end|>")
            )
            assert not (has_label and stops) or run.endswith(stops) or never_closed or left_open, (kind, spans)
            assert not has_label or WORD.search(run), (kind, spans)
        first = [message["role"] for message in chat].index("assistant")
        if any(word[0] == "L" for word in WORD.findall(str(chat[first]))):
            row = min(each_branch(row, 0), key=lambda branch: np.argmax(np.not_equal(branch["labels"], -100)))
            row = {name: list(map(int, row[name])) for name in ("input_ids", "labels")}
            prompt = tokenizer.apply_chat_template(messages[:first], tools=tools, add_generation_prompt=True)
            start = next(at for at, label in enumerate(row["labels"]) if label != -100)
            given, before = (after_question(ids, tokenizer) for ids in (prompt["input_ids"], row["input_ids"][:start]))
            assert given[: len(before)] == before, (kind, "labels start late", spans)
            assert given[len(before) :][:1] != [row["input_ids"][start]], (kind, "labels start early", spans)


def after_question(ids, tokenizer):
    question = tokenizer("Xask")["input_ids"]
    return next(ids[at:] for at in range(len(ids)) if ids[at : at + len(question)] == question)
