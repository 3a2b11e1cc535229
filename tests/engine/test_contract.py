"""What every strategy must do. The oracle is each example alone, through the model's plain `forward`."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.choice import choose_strategy
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.trials import trials_of
from hf_padkit.engine.strategies.ranking import STRATEGIES
from hf_padkit.engine.strategies.strategy import Needs, Obstacle
from hf_padkit.models.conditions import facts_of
from hf_padkit.models.running_pass import RunningPass, running_pass
from tests.support.training import gradient_of, relative_error
from tests.support.zoo import tiny_model, token_rows

[BEGINNING] = token_rows([6], seed=3)
ROWS = [*token_rows([9, 1, 9]), *(BEGINNING + ending for ending in token_rows([2, 5], seed=1))]

pytestmark = pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: strategy.name)


def passes_of(strategy, model):
    rules = rules_for(model, trials_of(strategy))
    assert strategy.verdict(rules).safe
    collation = Collation(use="run").bound_to(model, rules)
    examples = collation.prepare(ROWS)
    classes = strategy.classes(rules, collation.lengths(examples), Needs())
    classes = np.zeros(len(ROWS)) if classes is None else classes
    for label in np.unique(classes):
        members = np.flatnonzero(classes == label)
        members = members[strategy.order([examples[at]["input_ids"] for at in members])].tolist()
        yield rules, strategy.lay_out(collation, [examples[at] for at in members], members)


def wishes_for(strategy):
    return {"padding_free": strategy.name == "flat" or "auto", "shared_fraction": 1}


def logits_by_row(strategy, model):
    results = {}
    for rules, one in passes_of(strategy, model):
        with one.strategy.active(model, rules, one):
            results.update(zip(one.numbers, one.layout.split(model(**one.inputs).logits), strict=True))
    return [results[number] for number in range(len(ROWS))]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "gemma2"])
def test_each_example_gets_what_it_gets_alone(strategy, model_type):
    lacks_soft_capping = model_type == "gemma2" and strategy.name.startswith("compiled")
    model = tiny_model(model_type, **{"attn_logit_softcapping": None} if lacks_soft_capping else {})
    alone = [model(torch.tensor([row])).logits[0] for row in ROWS]
    torch.testing.assert_close(logits_by_row(strategy, model), alone, atol=2e-4, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_gradient_with_an_adapter_and_a_backward_pass_after_all_passes(strategy, reentrant):
    if strategy.obstacle(
        facts_of(model := tiny_model("llama")), rules_for(model, ()), Needs(training=True, **wishes_for(strategy))
    ):
        pytest.skip("it serves no training")
    model = get_peft_model(tiny_model("llama"), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).train()
    sum(model(torch.tensor([row])).logits.square().sum() for row in ROWS).backward()
    expected = gradient_of(model)
    model.zero_grad()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    sum(logits.square().sum() for logits in logits_by_row(strategy, model)).backward()
    assert relative_error(gradient_of(model), expected) < 1e-4


def test_the_model_is_left_as_it_was_even_after_an_error(strategy):
    model = tiny_model("llama").train()
    model.gradient_checkpointing_enable()
    rules, one = next(passes_of(strategy, model))

    def state():
        return [dict(vars(module)) for module in model.modules()], deepcopy(vars(model.config))

    before = state()
    with pytest.raises(KeyError), strategy.active(model, rules, one):
        raise KeyError
    assert state() == before and running_pass() == RunningPass()


def test_a_pass_counts_its_positions_and_can_be_sent_to_another_process(strategy):
    passes = [pickle.loads(pickle.dumps(one)) for _, one in passes_of(strategy, tiny_model("llama"))]
    assert {one.strategy for one in passes} == {strategy}
    assert sum(one.real_tokens for one in passes) == sum(map(len, ROWS))
    computed, distinct = sum(one.positions for one in passes), sum(map(len, ROWS)) - len(BEGINNING)
    assert (computed == distinct) == strategy.shares_prefixes
    assert computed <= sum(map(len, ROWS)) or not strategy.skips_padding


def test_it_is_chosen_once_all_faster_ones_are_ruled_out(strategy):
    model, faster = tiny_model("llama"), STRATEGIES[: STRATEGIES.index(strategy)]
    model = torch.compile(model, backend="eager") if strategy.name.startswith("compiled") else model
    needs = Needs(**wishes_for(strategy), ruled_out={one.name: Obstacle("of this test") for one in faster})
    choice = choose_strategy(model, needs)
    assert choice.strategy == strategy
    assert set(choice.obstacles) == {one for one in faster if one.applies(facts_of(model), needs)}


def test_its_trial_fails_on_a_model_whose_rows_see_each_other(strategy):
    model = tiny_model("llama")
    model.model.norm.register_forward_hook(lambda _, __, states: states + states.mean((0, 1)))
    assert strategy.verdict(rules_for(model, trials_of(strategy))).safe == (strategy.name == "single")
