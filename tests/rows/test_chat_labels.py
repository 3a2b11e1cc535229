"""Which characters of a chat get labels, under templates of every habit."""

from itertools import groupby

import pytest
import transformers

from hf_padkit import PadkitError, encode
from hf_padkit.errors import PadkitWarning
from tests.support.collating import decoder_tokenizer

OPEN = "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
# The user quotes the answer, and the answer is also the name of a role.
CHAT = [
    {"role": "user", "content": "Say assistant"},
    {"role": "assistant", "content": "assistant"},
    {"role": "user", "content": "yes?"},
    {"role": "assistant", "content": "yes "},
    {"role": "user", "content": "the end"},
]


def turns(body, after=OPEN):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


def answers(template, row, tokenizer=None):
    tokenizer = tokenizer or decoder_tokenizer(frame="<s> $A")
    tokenizer.chat_template = template or tokenizer.chat_template
    [encoded] = encode([row], tokenizer)
    chat = row.get("messages") or row["prompt"] + row["completion"]
    assert encoded["input_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]
    runs = groupby(encoded["labels"], key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for labelled, run in runs if labelled]


PLAIN = "<|{{ m.role }}|>\n{{ m.content }}<|end|>{{ '\n' }}"
TAGGED = "<|{{ m.role }}|>\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}INSIDE{% endgeneration %}"
TAGGED += "OUTSIDE{% else %}{{ m.content }}<|end|>{% endif %}"
TEMPLATES = {
    "plain": (turns(PLAIN), "{}<|end|>"),
    "no generation prompt": (turns(PLAIN, after=""), "{}<|end|>"),
    "an EOS after the last turn": (
        turns(PLAIN, "{% if add_generation_prompt %}<|assistant|>\n{% else %}</s>{% endif %}"),
        "{}<|end|>",
    ),
    "an end that is no token": (turns("[{{ m.role }}]\n{{ m.content }}[/turn]\n", ""), "{}[/turn]"),
    "a space before the end": (
        turns("{% if m.role == 'user' %}<s>[I] {{ m.content }}[/I]\n{% else %}{{ m.content }} </s>{% endif %}", ""),
        "{} </s>",
    ),
    "tags with the end": (turns(TAGGED.replace("INSIDE", "<|end|>").replace("OUTSIDE", "")), "{}<|end|>"),
    "tags without the end": (turns(TAGGED.replace("INSIDE", "").replace("OUTSIDE", "<|end|>")), "{}<|end|>"),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_answers_and_their_end_tokens(name):
    template, form = TEMPLATES[name]
    assert answers(template, {"messages": CHAT}) == [form.format("assistant"), form.format("yes ")]
    assert answers(template, {"prompt": CHAT[:3], "completion": CHAT[3:4]}) == [form.format("yes ")]


@pytest.mark.parametrize(("change", "expected"), [("trim", ["assistant", "yes"]), ("upper", ["ASSISTANT", "YES "])])
def test_a_template_that_rewrites_the_content(change, expected):
    template = turns(PLAIN.replace("m.content", f"m.content | {change}"))
    assert answers(template, {"messages": CHAT}) == [f"{answer}<|end|>" for answer in expected]


def test_a_template_that_keeps_only_the_last_turns_reasoning():
    thought = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning }}</think>{% endif %}"
    template = turns("<|{{ m.role }}|>\n" + thought + "{{ m.content.split('</think>')[-1] }}<|end|>")
    chat = [CHAT[0], {"role": "assistant", "content": "<think>a</think>no"}, CHAT[2], CHAT[3] | {"reasoning": "b"}]
    with pytest.raises(PadkitError, match="drops the reasoning of message 1"):  # also where that is the last turn
        answers(template, {"messages": chat})
    assert answers(template, {"messages": chat[2:]}) == ["<think>b</think>yes <|end|>"]


def test_tool_calls_get_labels_and_their_results_do_not():
    call = "{% if m.tool_calls %}{{ m.tool_calls[0].name }}()<|eom|>{% else %}{{ m.content }}<|end|>{% endif %}"
    chat = [CHAT[0], {"role": "assistant", "tool_calls": [{"name": "look"}]}, {"role": "tool", "content": "4"}, CHAT[3]]
    assert answers(turns("<|{{ m.role }}|>\n" + call), {"messages": chat}) == ["look()<|eom|>", "yes <|end|>"]


def test_a_tools_result_inside_the_turn_of_its_call_gets_no_label():
    result = "{% if not loop.last %}<|eom|>{{ loop.nextitem.content }}{% endif %}"
    call = "{% if m.tool_calls %}{{ m.tool_calls[0].name }}()" + result + "{% else %}{{ m.content }}<|end|>{% endif %}"
    template = turns("{% if m.role != 'tool' %}<|{{ m.role }}|>\n" + call + "{% endif %}")
    chat = [CHAT[0], {"role": "assistant", "tool_calls": [{"name": "look"}]}, {"role": "tool", "content": "4"}, CHAT[3]]
    assert answers(template, {"messages": chat}) == ["look()<|eom|>", "yes <|end|>"]


def test_where_nothing_closes_a_turn_the_next_role_is_its_end_token():
    template = turns("<|{{ m.role }}|>\n{{ m.content }}")
    assert answers(template, {"messages": CHAT}) == ["assistant<|user|>", "yes <|user|>"]


def test_a_tokenizer_without_offsets():
    template = turns("{{ m.role }}:{{ m.content }}</s>", "")
    assert answers(template, {"messages": CHAT[:3]}, transformers.ByT5Tokenizer()) == ["assistant</s>"]


def test_a_chat_with_no_answer_is_reported():
    with pytest.warns(PadkitWarning, match="1 of 1 rows are left with no label"):
        assert answers(turns(PLAIN), {"messages": CHAT[:1]}) == []


def test_the_templates_own_refusal_names_the_row():
    with pytest.raises(PadkitError, match=r"Row 0.*roles must alternate"):
        answers("{{ raise_exception('roles must alternate') }}", {"messages": CHAT})


@pytest.mark.pretrained
def test_smollm2_whose_template_has_no_generation_tags():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert answers(None, {"messages": CHAT}, tokenizer) == ["assistant<|im_end|>", "yes <|im_end|>"]
