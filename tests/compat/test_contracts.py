"""Each name of hf_padkit/compat against the real library, so that a release that moves or changes it fails here."""

import ast
import inspect
import sys
from contextlib import nullcontext
from copy import deepcopy
from functools import wraps
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.state import AcceleratorState, GradientState, PartialState
from datasets import Dataset, concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from torch import nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, get_worker_info

import hf_padkit
from tests.support.metrics import Averaged, Recording
from tests.support.training import numeral_tokenizer
from tests.support.zoo import tiny_model

COMPAT = Path(hf_padkit.__file__).with_name("compat")
COVERED = set()
IDS = torch.tensor([[11, 12, 13, 14, 15]])
ROWS = Dataset.from_list([{"input_ids": [10 + number], "labels": [1], "note": "x"} for number in range(6)])


def contract(module, library, *names):
    """Calls the test with these names of a compat module, and says in any failure what is to be mended."""
    COVERED.update(f"{module}.{name}" for name in names)

    def decorate(test):
        @wraps(test)
        def run(**fixtures):
            try:
                loaded = import_module(f"hf_padkit.compat.{module}")
                test(*(getattr(loaded, name) for name in names), **fixtures)
            except Exception as error:
                release = sys.version.split()[0] if library == "Python" else version(library)
                message = f"{library} {release} has moved or changed what {', '.join(names)} relies on"
                raise AssertionError(f"{message}. Update hf_padkit/compat/{module}.py. {error!r}") from error

        run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[len(names) :])
        return run

    return decorate


@pytest.fixture
def arguments(tmp_path, fresh_accelerate):
    return transformers.Seq2SeqTrainingArguments(tmp_path, per_device_train_batch_size=3, use_cpu=True, report_to=[])


@pytest.fixture
def trainer(arguments):
    return transformers.Trainer(tiny_model("gpt2"), arguments, data_collator=list, train_dataset=ROWS)


# accelerate and DeepSpeed


@contract("accelerate_internals", "accelerate", "teach_accelerate")
def test_teach_accelerate(teach_accelerate, fresh_accelerate):
    class Batches(list):
        batch_size = None

    sharded = []
    teach_accelerate(Batches, lambda _, processes: sharded.append(processes), lambda _: 4)
    batches, accelerator = Batches([[0], [1, 2, 3, 4]]), Accelerator(cpu=True)
    for sampler, total in ((batches, 4), (BatchSamplerShard(batches, 2, 1), 8)):
        loader = accelerator.prepare(DataLoader(range(5), batch_sampler=sampler))
        assert loader.total_batch_size == total
        assert [accelerator.gather_for_metrics(batch).tolist() for batch in loader][-1] == [1, 2, 3, 4]
    stock = accelerator.prepare(DataLoader(range(5), batch_size=3))
    assert sharded == [2] and stock.total_batch_size == 3 and [stock.remainder for _ in stock] == [2, 2]


@contract("accelerate_internals", "accelerate", "shared_states")
def test_shared_states(shared_states, fresh_accelerate):
    assert shared_states() == [{}, {}, {}]
    Accelerator(cpu=True)
    live = [vars(state) for state in (AcceleratorState(cpu=True), GradientState(), PartialState())]
    assert all(ours and ours is theirs for ours, theirs in zip(shared_states(), live, strict=True))


@contract("accelerate_internals", "accelerate", "autocast_inside", "forward_without_autocast")
def test_forward_without_autocast(autocast_inside, forward_without_autocast, fresh_accelerate):
    layer, inputs = nn.Linear(8, 8), torch.randn(2, 8)
    exact = layer(inputs)
    assert forward_without_autocast(layer) is None
    prepared = Accelerator(cpu=True, mixed_precision="bf16").prepare(layer)
    assert not torch.equal(prepared(inputs), exact)
    assert torch.equal(forward_without_autocast(prepared)(inputs), exact)
    assert autocast_inside(prepared) == torch.bfloat16 and autocast_inside(nn.Linear(8, 8)) is None
    assert vars(AcceleratorState())["_mixed_precision"] == "bf16"


@contract("accelerate_internals", "accelerate", "DISPATCHED_FORWARD", "FORWARD_WITHOUT_AUTOCAST")
def test_where_accelerate_keeps_the_forward_that_it_wraps(dispatched, without_autocast, fresh_accelerate):
    hooked, prepared = nn.Linear(2, 2), nn.Linear(2, 2)
    plain = [hooked.forward, prepared.forward]
    add_hook_to_module(hooked, ModelHook())
    Accelerator(cpu=True, mixed_precision="bf16").prepare(prepared)
    assert [vars(hooked)[dispatched], vars(prepared)[without_autocast]] == plain


@contract("accelerate_internals", "accelerate", "forget_preparation")
def test_forget_preparation(forget_preparation, fresh_accelerate):
    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), nn.Linear(2, 2)
    plain = model.forward
    forget_preparation(accelerator.prepare_model(model, evaluation_mode=True))
    assert model.forward == plain
    assert accelerator.prepare_model(model).forward != plain


@contract("accelerate_internals", "deepspeed", "is_partitioned")
def test_is_partitioned(is_partitioned):
    pytest.importorskip("deepspeed")
    from deepspeed.runtime.zero.utils import is_zero_param

    weight = nn.Parameter(torch.ones(2))
    assert not is_partitioned(weight) and not is_zero_param(weight)
    weight.ds_id = 0
    assert is_partitioned(weight) and is_zero_param(weight)


# datasets and evaluate


@contract("datasets_internals", "datasets", "selected_rows")
def test_selected_rows(selected_rows):
    assert selected_rows(ROWS) is None
    for view in (ROWS.select([4, 0, 2]), ROWS.shuffle(seed=0), ROWS.filter(lambda row: row["input_ids"][0] % 2)):
        assert view.data.column("input_ids").take(selected_rows(view)).to_pylist() == list(view["input_ids"])


@contract("datasets_internals", "datasets", "is_split_by_node")
def test_is_split_by_node(is_split_by_node):
    stream = ROWS.to_iterable_dataset(num_shards=2)
    share = split_dataset_by_node(stream, rank=0, world_size=2)
    assert not is_split_by_node(stream) and is_split_by_node(share) and is_split_by_node(share.map(dict))


@contract("datasets_internals", "datasets", "may_mix_columns")
def test_may_mix_columns(may_mix_columns):
    stream, other = ROWS.to_iterable_dataset(), ROWS.rename_column("input_ids", "ids").to_iterable_dataset()
    mixed = interleave_datasets([stream, other])
    assert may_mix_columns(mixed) and may_mix_columns(mixed.shuffle(seed=0).take(2))
    assert may_mix_columns(concatenate_datasets([stream, other]))
    assert not may_mix_columns(stream.shuffle(seed=0))


@contract("datasets_internals", "evaluate", "metric_takes")
def test_metric_takes(metric_takes):
    assert metric_takes(Averaged(), "average") and not metric_takes(Recording(), "average")
    assert Averaged().compute(predictions=[1], references=[1], average="macro") == {"average": "macro"}


# Python's imports


@contract("import_hook", "Python", "when_imported")
def test_when_imported(when_imported, tmp_path, monkeypatch):
    (tmp_path / "awaited_module.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    when_imported("awaited_module", lambda module: seen.append(module.ANSWER))
    assert not seen
    import_module("awaited_module")
    when_imported("awaited_module", lambda module: seen.append(module.ANSWER + 1))
    del sys.modules["awaited_module"]
    assert seen == [42, 43]


# torch


@contract("torch_internals", "torch", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only")
def test_trees(tree_flatten, tree_leaves, tree_map, tree_map_only):
    tree = {"a": [1, (2, "b")]}
    assert tree_flatten(tree)[0] == tree_leaves(tree) == [1, 2, "b"]
    assert tree_map(str, tree) == {"a": ["1", ("2", "b")]}
    assert tree_map_only(int, lambda number: -number, tree) == {"a": [-1, (-2, "b")]}
    (logits,) = tree_leaves(transformers.modeling_outputs.CausalLMOutput(logits=IDS))
    assert logits is IDS


@contract("torch_internals", "torch", "as_plain_tensors")
def test_as_plain_tensors(as_plain_tensors):
    class Intercepted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return "intercepted"

    tensor = torch.ones(2).as_subclass(Intercepted)
    with as_plain_tensors():
        assert type(tensor.sum()) is torch.Tensor
    assert tensor.sum() == "intercepted"


@contract("torch_internals", "torch", "tables_of")
def test_tables_of(tables_of):
    module = nn.Module()
    before = [(table, dict(table)) for table in tables_of(module)]
    module.note, module.child, module.weight = "x", nn.ReLU(), nn.Parameter(torch.ones(1))
    module.register_buffer("count", torch.ones(1))
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    assert [len(table) - len(then) for table, then in before] == [1] * 6


@contract("torch_internals", "torch", "own_weights_of")
def test_own_weights_of(own_weights_of):
    layer = nn.Linear(2, 2, bias=False)
    layer.inner = nn.Linear(2, 2)
    assert own_weights_of([layer]) == [layer.weight]


@contract("torch_internals", "torch", "submodules_of", "hooked_among")
def test_the_fast_walks_over_modules(submodules_of, hooked_among):
    model = tiny_model("t5", "seq2seq")
    model.encoder.owner = nn.ModuleDict({"circle": model, "nothing": None})
    assert sorted(map(id, submodules_of(model))) == sorted(map(id, model.modules()))
    model.encoder.register_forward_hook(print), model.decoder.register_forward_pre_hook(print)
    assert hooked_among([model, model.encoder, model.decoder]) == [1, 2]


@contract("transformers_internals", "transformers", "CAPTURING_HOOKS_FLAG")
def test_a_model_notes_that_it_has_capturing_hooks(flag):
    model = tiny_model("llama", "base")
    assert flag not in vars(model)
    model(IDS, output_hidden_states=True)
    assert vars(model)[flag] and model.layers[0]._forward_hooks


@contract("torch_internals", "torch", "global_hooks")
def test_global_hooks(global_hooks):
    with nn.modules.module.register_module_forward_hook(min):
        assert global_hooks() == [min]


@contract("torch_internals", "torch", "hooks_of")
def test_hooks_of(hooks_of):
    module = nn.ReLU()
    assert hooks_of(module, backward=True) == {}
    forward = {module.register_forward_pre_hook(min).id: min, module.register_forward_hook(max).id: max}
    backward = {module.register_full_backward_pre_hook(any).id: any, module.register_full_backward_hook(all).id: all}
    assert (hooks_of(module), hooks_of(module, backward=True)) == (forward, forward | backward)


@contract("torch_internals", "torch", "output_hooks_of")
def test_output_hooks_of(output_hooks_of):
    module = nn.ReLU()
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    assert output_hooks_of(module) == [max]


@contract("torch_internals", "torch", "writes_so_far")
def test_writes_so_far(writes_so_far):
    tensor = torch.zeros(2)
    before = writes_so_far(tensor)
    assert writes_so_far(tensor) == before != writes_so_far(tensor.add_(1))
    with torch.inference_mode():
        assert writes_so_far(torch.zeros(2)) is None


@contract("transformers_internals", "transformers", "remembers_lengths")
def test_remembers_lengths(remembers_lengths):
    llama = tiny_model("llama").model
    assert remembers_lengths(llama.rotary_emb) and not remembers_lengths(llama.norm)
    assert remembers_lengths(tiny_model("big_bird", "masked_lm").bert)


@contract("torch_internals", "torch", "uncompiled")
def test_uncompiled(uncompiled):
    module = nn.Linear(1, 1)
    assert uncompiled(module) is None and uncompiled(torch.compile(module, backend="eager")) is module


@pytest.mark.processes
@contract("torch_internals", "torch", "read_as_if_outside_a_worker")
def test_read_as_if_outside_a_worker(read_as_if_outside_a_worker):
    class Reader(IterableDataset):
        def __iter__(self):
            for hidden in read_as_if_outside_a_worker(get_worker_info() is None for _ in range(2)):
                yield [hidden, get_worker_info().id]
            yield ["afterwards", get_worker_info().id]

    loader = DataLoader(Reader(), batch_size=None, num_workers=1, multiprocessing_context="fork")
    assert list(loader) == [[True, 0], [True, 0], ["afterwards", 0]]


# Trainer


@contract("trainer_internals", "transformers", "GPU_COUNT")
def test_gpu_count(name, arguments):
    assert getattr(arguments, name) == arguments.n_gpu == 0
    setattr(arguments, name, 2)
    assert (arguments.n_gpu, arguments.train_batch_size) == (2, 6)


@contract("trainer_internals", "transformers", "PRIVATE_HOOKS")
def test_private_hooks(hooks, arguments):
    rows = [{"input_ids": [11, 12], "labels": [11, 12]}]
    trainer, called = transformers.Trainer(tiny_model("gpt2"), arguments, None, rows, rows), set()
    for name in vars(hooks).values():
        method = getattr(trainer, name)
        setattr(trainer, name, lambda *a, name=name, method=method, **k: called.add(name) or method(*a, **k))
    trainer.train()
    trainer.evaluate()
    assert called == set(vars(hooks).values())


@contract("trainer_internals", "transformers", "COLUMN_REMOVERS")
def test_column_removers(removers, trainer):
    for name in removers:
        setattr(trainer, name, lambda given, description=None: given)
    for rows in (ROWS, ROWS.to_list()):
        assert "note" in next(iter(trainer.get_test_dataloader(rows)))[0]


@contract("trainer_internals", "transformers", "train_batch_size_of")
def test_train_batch_size_of(train_batch_size_of, trainer):
    assert train_batch_size_of(trainer) == len(next(iter(trainer.get_train_dataloader()))) == 3


@contract("trainer_internals", "transformers", "set_train_batch_size")
def test_set_train_batch_size(set_train_batch_size, trainer):
    set_train_batch_size(trainer, 2)
    assert trainer.args.train_batch_size == len(next(iter(trainer.get_train_dataloader()))) == 2


@contract("trainer_internals", "transformers", "prepared_inputs")
def test_prepared_inputs(prepared_inputs, trainer, monkeypatch):
    monkeypatch.setattr(type(trainer.args), "device", torch.device("meta"))
    assert prepared_inputs(trainer, {"input_ids": IDS})["input_ids"].is_meta


@contract("trainer_internals", "transformers", "stock_sampler_of")
def test_stock_sampler_of(stock_sampler_of, trainer):
    sampler = stock_sampler_of(trainer, ROWS.select(range(4)))
    assert isinstance(sampler, RandomSampler) and sorted(sampler) == [0, 1, 2, 3]


@contract("trainer_internals", "transformers", "columns_taken_by")
def test_columns_taken_by(columns_taken_by, trainer):
    assert columns_taken_by(trainer) & {"input_ids", "labels", "label", "note"} == {"input_ids", "labels", "label"}


@contract("trainer_internals", "transformers", "without_unused_columns")
def test_without_unused_columns(without_unused_columns, trainer):
    for given in (ROWS, ROWS.to_list()):
        rows, collator = without_unused_columns(trainer, given, "training")
        assert collator([rows[0]]) == [{"input_ids": [10], "labels": [1]}]


@pytest.mark.newest
@contract("trainer_internals", "trl", "figures_of_batches")
def test_figures_of_batches(figures_of_batches, tmp_path, fresh_accelerate):
    from trl import SFTConfig, SFTTrainer

    args, tokenizer = SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to=[]), numeral_tokenizer()
    trainer = SFTTrainer(
        tiny_model("llama"), args, train_dataset=ROWS.remove_columns("labels"), processing_class=tokenizer
    )
    figures_of_batches(trainer, "eval")["entropy"] += [1, 4]
    trainer.model.eval()
    trainer.log({})
    assert trainer.state.log_history[-1]["eval_entropy"] == 2.5


@contract("trainer_internals", "transformers", "generation_options_of")
def test_generation_options_of(generation_options_of, arguments):
    class Stopped(transformers.Seq2SeqTrainer):
        def evaluation_loop(self, *_, **__):
            raise InterruptedError(generation_options_of(self))

    model = tiny_model("t5", "seq2seq")
    model.generation_config.length_penalty = 0.5
    with pytest.raises(InterruptedError) as stop:
        Stopped(model, arguments).evaluate(ROWS, num_beams=3)
    assert stop.value.args[0].items() >= {"num_beams": 3, "length_penalty": 0.5}.items()


# Transformers' models and PEFT


@contract("transformers_internals", "transformers", "MASKS_RESTART_IN_FLAT_ROWS")
def test_whether_chunks_restart_in_a_flat_row(restart):
    config = transformers.LlamaConfig(attention_chunk_size=2, attn_implementation="eager")
    create = transformers.masking_utils.create_chunked_causal_mask
    given = {"attention_mask": None, "position_ids": torch.tensor([[0, 1, 2, 0, 1]])}
    taken = inspect.signature(create).parameters
    given["cache" if "cache" in taken else "past_key_values"] = None
    if "cache_position" in taken:
        given["cache_position"] = torch.arange(5)
    # The second example's two tokens are one chunk alone, and lie in two chunks of the row.
    assert bool(create(config, torch.zeros(1, 5, 4), **given)[0, 0, 4, 3] == 0) == restart


@contract("transformers_internals", "transformers", "flag_for_hidden_states")
def test_flag_for_hidden_states(flag_for_hidden_states):
    model, flag = tiny_model("llama", num_hidden_layers=2), flag_for_hidden_states(1)
    every, kept = (model(IDS, output_hidden_states=one).hidden_states for one in (True, flag))
    assert torch.equal(kept[1], every[1])
    assert [one is not None for one in kept] == [flag is True, True, flag is True]


@contract("transformers_internals", "transformers", "CACHE_ARGUMENT")
def test_cache_argument(name):
    model = tiny_model("gpt2")
    cache = transformers.DynamicCache(config=model.config)
    model(IDS, use_cache=True, **{name: cache})
    assert cache.get_seq_length() == 5


@contract("transformers_internals", "transformers", "CACHE_LAYERS_WITHOUT_WINDOWS")
def test_cache_layers(without_windows):
    for name in ("llama", "mistral"):
        layers = transformers.DynamicCache(config=tiny_model(name).config).layers
        assert {without_windows[type(layer)] for layer in layers} == {transformers.DynamicLayer}


@pytest.mark.newest
@contract("transformers_internals", "transformers", "recurrent_states_of", "set_recurrent_length")
def test_recurrent_cache_layers(states_of, set_length):
    cache = tiny_model("mamba2")(IDS.repeat(3, 1), use_cache=True).cache
    assert [len(state) for table in states_of(cache.layers[0]) for state in table.values()] == [3, 3]
    set_length(cache.layers[0], 9)
    assert cache.get_seq_length() == 9 and not states_of(transformers.DynamicLayer())


@contract("transformers_internals", "transformers", "ATTENTION_SETTING", "attention_of")
def test_the_attention_setting(name, attention_of):
    model = tiny_model("llama", attention="sdpa")
    assert attention_of(model.config) == vars(model.config)[name] == "sdpa"
    setattr(model.config, name, "eager")
    assert attention_of(model.config) == "eager" and model(IDS, output_attentions=True).attentions[0].ndim == 4


@contract("transformers_internals", "peft", "ADAPTER_SWITCHES")
def test_adapter_switches(names):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=1, target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), config)
    model.add_adapter("other", deepcopy(config))

    def switches():
        return repr([vars(model.base_model.model[0])[name] for name in names])

    seen = {switches()}
    with model.disable_adapter():
        seen.add(switches())
    model.set_adapter("other")
    seen.add(switches())
    model.merge_adapter()
    assert len(seen | {switches()}) == 4


@contract("transformers_internals", "transformers", "sampling_loop_of", "beam_search_of")
def test_the_decoding_loops_take_what_generate_prepares(sampling_loop_of, beam_search_of):
    model = tiny_model("gpt2")
    for loop_of, beams in ((sampling_loop_of, 1), (beam_search_of, 2)):

        def decode(model, input_ids, loop_of=loop_of, **prepared):
            return loop_of(model)(input_ids, **prepared)

        options = {"max_new_tokens": 3, "num_beams": beams, "do_sample": False}
        assert torch.equal(model.generate(IDS, custom_generate=decode, **options), model.generate(IDS, **options))


@contract("transformers_internals", "transformers", "CHECKPOINT_FUNCTIONS")
def test_checkpoint_functions(names):
    model, calls = tiny_model("gpt2").train(), []
    model.gradient_checkpointing_enable()
    layer = model.transformer.h[0]
    [name] = [name for name in names if name in vars(layer)]
    stock = getattr(layer, name)
    setattr(layer, name, lambda *given, **options: calls.append(given[0]) or stock(*given, **options))
    model(IDS, use_cache=False)
    assert len(calls) == 1 and callable(calls[0])


@contract("transformers_internals", "transformers", "supports_sdpa")
def test_supports_sdpa(supports_sdpa):
    assert supports_sdpa(transformers.LlamaForCausalLM) and not supports_sdpa(transformers.RwkvForCausalLM)


@contract("transformers_internals", "transformers", "can_load")
def test_can_load(can_load):
    config = transformers.GPT2Config()
    assert can_load(transformers.AutoModelForCausalLM, config)
    assert not can_load(transformers.AutoModelForMaskedLM, config)


@contract("transformers_internals", "transformers", "mask_query_length", "mask_device", "CACHE_ARGUMENT")
def test_the_arguments_of_a_mask_function(mask_query_length, mask_device, cache_argument, monkeypatch):
    model, seen = tiny_model("llama", attention="eager"), []

    def build_mask(**arguments):
        seen.append((mask_query_length(arguments), mask_device(arguments)))

    cache = {cache_argument: transformers.DynamicCache(config=model.config)}
    model(IDS, use_cache=True, **cache)
    masks = transformers.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, "eager", build_mask)
    model(IDS[:, :2], use_cache=True, **cache)
    assert seen == [(2, torch.device("cpu"))]


@contract("transformers_internals", "transformers", "forget_long_inputs")
def test_forget_long_inputs(forget_long_inputs):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    rotary = tiny_model("llama", rope_parameters=rope, max_position_embeddings=8).model.rotary_emb

    def cosines(length):
        return rotary(torch.zeros(1), torch.arange(length)[None])[0]

    for length in (8, 12):
        fresh = cosines(length)
        cosines(40)
        # Older versions remember a long input only for lengths that need no scaling themselves.
        assert length > 8 or not torch.equal(cosines(length), fresh)
        forget_long_inputs(rotary)
        assert torch.equal(cosines(length), fresh)


@contract("transformers_internals", "transformers", "forget_last_sequence")
def test_forget_last_sequence(forget_last_sequence):
    def logits():
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(IDS[:, :1], **options).logits[0]

    model = tiny_model("recurrent_gemma")
    fresh = logits()
    model.generate(IDS, max_new_tokens=2)
    for module in model.modules():
        forget_last_sequence(module)
    assert torch.equal(logits(), fresh)


def test_every_name_has_a_contract():
    names = set()
    for path in set(COMPAT.glob("*.py")) - {COMPAT / "pickling.py"}:  # which has test_pickling.py
        for node in ast.parse(path.read_text()).body:
            found = [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else []
            if isinstance(node, ast.Assign | ast.AnnAssign):
                found = [ast.unparse(target) for target in getattr(node, "targets", None) or [node.target]]
            if found == ["__all__"]:
                found = ast.literal_eval(node.value)
            names |= {f"{path.stem}.{name}" for name in found if not name.startswith("_")}
    assert names == COVERED


@contract("torch_internals", "torch", "without_interceptors")
def test_function_modes_can_be_switched_off(without_interceptors):
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *_, **__):
            raise LookupError

    with Refusing():
        with without_interceptors():
            assert int(torch.ones(2).sum()) == 2
        with pytest.raises(LookupError):
            torch.ones(2)


@contract("torch_internals", "torch", "VARLEN_TAKES_GROUPED_HEADS")
def test_the_variable_length_kernel_takes_grouped_heads_where_it_says_so(takes_them):
    query, key = torch.empty(5, 4, 8, device="meta"), torch.empty(5, 2, 8, device="meta")
    edges = torch.empty(2, dtype=torch.int32, device="meta")
    with nullcontext() if takes_them else pytest.raises(TypeError):
        assert varlen_attn(query, key, key, edges, edges, 5, 5, enable_gqa=True).shape == query.shape


@contract("torch_internals", "torch", "without_gradient_hooks")
def test_gradient_hooks_can_be_left_out_for_a_while(without_gradient_hooks):
    weight = torch.ones((), requires_grad=True)
    weight.register_hook(lambda gradient: gradient / 2)
    with without_gradient_hooks([weight]):
        assert torch.autograd.grad(weight * 3, weight)[0] == 3
    assert torch.autograd.grad(weight * 3, weight)[0] == 1.5


@contract("torch_internals", "torch", "any_is_compiled")
def test_each_way_of_compiling_shows(any_is_compiled):
    def is_compiled(model):
        return any_is_compiled(model.modules())

    in_place, by_forward = nn.Linear(1, 1), nn.Linear(1, 1)
    assert not is_compiled(in_place)
    in_place.compile(backend="eager")
    by_forward.forward = torch.compile(by_forward.forward, backend="eager")
    assert all(map(is_compiled, [in_place, by_forward, torch.compile(nn.Linear(1, 1), backend="eager")]))


@contract("torch_internals", "torch", "eagerly")
def test_compiled_code_can_be_run_as_written(eagerly):
    graphs = []
    double = torch.compile(lambda values: 2 * values, backend=lambda graph, _: graphs.append(graph) or graph)
    first, second = eagerly(), eagerly()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)  # as two threads may overlap
    assert double(IDS).equal(2 * IDS) and not graphs
    second.__exit__(None, None, None)
    assert double(IDS).equal(2 * IDS) and graphs


@contract("torch_internals", "torch", "pausing_the_compiler", "with_the_compiler")
def test_the_compiler_can_be_paused_and_resumed(pausing_the_compiler, with_the_compiler):
    graphs, seen = [], []

    @pausing_the_compiler
    def paused(compiler, values):
        seen.append((compiler is not None, torch.compiler.is_compiling()))
        return with_the_compiler(compiler, lambda values: 2 * values, values + 1)

    assert paused(IDS).equal(2 * IDS + 2)
    compiled = torch.compile(lambda values: paused(values), backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(IDS).equal(2 * IDS + 2) and seen == [(False, False), (True, False)]
    assert len(graphs) == 1 and "add" not in graphs[0].code
