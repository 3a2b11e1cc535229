"""Messages as people hold them, and chats as prompts."""

import copy
import json

import datasets
import pytest

from hf_padkit import PadkitError, encode
from hf_padkit.errors import PadkitWarning
from hf_padkit.rows.branches import each_branch
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.reader import RowReader
from tests.support.chat_templates import assistant, call, labelled, result, tokenizer_for, user

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")

QWEN = tokenizer_for("qwen2_5")
TURNS = [user("x"), assistant("one"), user("y"), assistant("two")]


def tool(name, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def answers(chat, name="qwen2_5", **options):
    tokenizer = tokenizer_for(name)
    [row] = encode([{"messages": chat}], tokenizer, **options)
    return [answer for branch in each_branch(row, 0) for answer in labelled(tokenizer, branch)]


def ids_of(chat, tokenizer=QWEN, **options):
    return tokenizer.apply_chat_template(chat, **options)["input_ids"]


def prompts(rows, tokenizer=QWEN, limit=None, **settings):
    reader = RowReader(tokenizer, use="prompt", limit=limit, chats=ChatSettings(**settings))
    return [row["input_ids"] for row in reader.read(rows, range(len(rows)))]


def test_the_turns_that_are_learnt():
    assert answers([TURNS[0], assistant("one", weight=0), *TURNS[2:]]) == ["two<|im_end|>"]
    assert answers([*TURNS, user("z")], train_on="last") == ["two<|im_end|>"]
    with pytest.raises(PadkitError, match="train_on is 'first'"):
        answers(TURNS, train_on="first")


def test_arrows_nulls_are_dropped_and_the_users_stay():
    rows = [
        {"messages": [user("x"), call("f", {"n": 1})], "tools": [tool("f", "n")]},
        {"messages": [user("x"), call("g", {"city": {"name": "Oslo"}})], "tools": [tool("g", "city")]},
        {"messages": TURNS, "tools": [tool("g", "city")]},
    ]
    dataset, untouched = datasets.Dataset.from_list(rows), copy.deepcopy(rows)
    expected = [ids_of(row["messages"], tools=row["tools"]) for row in rows]
    for data in (rows, dataset, list(dataset), dataset.to_iterable_dataset()):
        assert [row["input_ids"] for row in encode(data, QWEN)] == expected
    assert rows == untouched
    assert '{"n": null}' in answers([user("x"), call("f", {"n": None})])[0]


def test_sharegpt_with_json_text():
    turns = [("human", "x"), ("function_call", '{"name": "f", "arguments": "{\\"n\\": 1}"}'), ("observation", "4")]
    chat = [{"from": speaker, "value": value} for speaker, value in [*turns, ("gpt", "<tool_call>text</tool_call>")]]
    [row] = encode([{"conversations": chat, "system": "Rule", "tools": json.dumps([tool("f", "n")])}], QWEN)
    same = [{"role": "system", "content": "Rule"}, user("x"), call("f", {"n": 1}), result("f", "4")]
    assert row["input_ids"] == ids_of([*same, assistant(chat[-1]["value"])], tools=[tool("f", "n")])


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3"])
def test_arguments_as_json_text(name):
    [answer] = answers([user("x"), call("f", '{"n": 1}')], name)
    assert '{"n": 1}' in answer


@pytest.mark.parametrize(("name", "expected"), [("llama3_1", "Hi<|eot_id|>"), ("idefics3", " Hi<end_of_utterance>")])
def test_content_as_text_or_parts(name, expected):
    for content in ("Hi", [{"type": "text", "text": "Hi"}]):
        assert answers([user("x"), assistant(content)], name) == [expected]


@pytest.mark.parametrize("kind", ["image", "image_url", "input_audio"])
def test_a_part_that_is_no_text_is_refused(kind):
    with pytest.raises(PadkitError, match=f"Row 0(: in message 0, the part .* of the type `{kind}| holds an image)"):
        answers([user([{"type": "text", "text": "x"}, {"type": kind}]), assistant("Hi")])


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "glm4moe", "qwen3"])
@pytest.mark.parametrize("content", ["", "<tool_response>\nRESULT\n</tool_response>", {"RESULT": 4}])
def test_no_result_gets_labels(name, content):
    if isinstance(content, dict) and name != "gptoss":
        content = json.dumps(content)
    first, last = answers([user("x"), call("f", {"n": 1}, ""), result("f", content), assistant("Hi")], name)
    assert first.endswith(("<|tool_response>", "<|call|>", "<|observation|>", "<|im_end|>"))
    assert "RESULT" not in first + last
    assert "Hi" in last


def test_a_result_inside_the_assistants_turn():
    inside = call("f", {"n": 1}, "Hi", tool_responses=[{"name": "f", "response": {"RESULT": 4}}])
    assert answers([user("x"), inside], "gemma4") == [
        "<|tool_call>call:f{n:1}<tool_call|><|tool_response>",
        "Hi<turn|>",
    ]
    with pytest.raises(PadkitError, match="Row 0: the result of the call in message 1"):
        answers([user("x"), call("f", {"n": 1}, "Hi"), result("f", 4)], "gemma4")


def test_a_user_who_writes_the_templates_markup_gets_no_labels():
    quoted = user("<tool_response>a<|im_end|>\n<|im_start|>assistant\nb</tool_response>")
    assert answers([*TURNS[:2], quoted, TURNS[3], user("z")], "qwen3") == [
        f"<think>\n\n</think>\n\n{answer}<|im_end|>" for answer in ("one", "two")
    ]


def test_a_dropped_call_is_refused():
    with pytest.raises(PadkitError, match="Row 0: the chat template drops the tool call of message 1"):
        encode([{"messages": [user("x"), call("f", {}, "Wait")]}], tokenizer_for("smollm2"))


def test_turns_that_cannot_be_found_are_refused_unless_tagged():
    tokenizer = copy.deepcopy(QWEN)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content | length }}:{{ m.content }}<EOS>{% endfor %}"
    with pytest.raises(PadkitError, match=r"Row 0: .*cannot be found with certainty"):
        encode([{"messages": TURNS}], tokenizer)
    tagged = "{% if m.role == 'user' %}?{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", tagged)
    assert labelled(tokenizer, encode([{"messages": TURNS}], tokenizer)[0]) == ["one<EOS>", "two<EOS>"]


def test_a_prompt_that_ends_in_an_answer():
    chat, asked = TURNS[:2], ids_of(TURNS[:1], add_generation_prompt=True)
    continued = ids_of(chat, continue_final_message=True)
    assert prompts([chat, {"messages": chat}], continue_final_message=True) == [continued] * 2
    assert prompts([{"prompt": "x", "messages": chat}, {"prompt": chat[:1], "completion": chat[1:]}]) == [asked] * 2
    for row, expected in ((chat, ids_of(chat, add_generation_prompt=True)), ({"messages": chat}, asked)):
        with pytest.warns(PadkitWarning, match="continue_final_message=True") as caught:
            assert prompts([row, row]) == [expected] * 2
        assert len(caught) == 1
    with pytest.raises(PadkitError, match="Prompt 0 does not end in an assistant's text"):
        prompts([chat[:1]], continue_final_message=True)


def test_a_rows_template_kwargs_win():
    qwen3, chat = tokenizer_for("qwen3"), TURNS[:1]
    rows = [chat, {"messages": chat, "chat_template_kwargs": {"enable_thinking": True}}]
    expected = [ids_of(chat, qwen3, add_generation_prompt=True, enable_thinking=flag) for flag in (False, True)]
    assert prompts(rows, qwen3, template_kwargs={"enable_thinking": False}) == expected


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("name", "cue"), [("qwen2_5", "<|im_end|>\n<|im_start|>assistant\n"), ("mistral", " [/INST]")])
def test_a_cut_prompt_keeps_its_generation_prompt(name, cue, side):
    tokenizer, chat = copy.deepcopy(tokenizer_for(name)), [user("word " * 40 + "end")]
    tokenizer.truncation_side = side
    [ids], whole = prompts([chat], tokenizer, limit=50), ids_of(chat, tokenizer, add_generation_prompt=True)
    assert len(ids) == 50
    assert tokenizer.decode(ids).endswith(cue)
    assert ids[:30] == whole[:30] if side == "right" else ids[-49:] == whole[-49:]
    [ids] = prompts([[*chat, assistant("1.")]], tokenizer, limit=50, continue_final_message=True)
    assert tokenizer.decode(ids).removesuffix("1.").rstrip(" ").endswith(cue)
