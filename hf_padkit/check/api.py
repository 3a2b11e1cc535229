"""`check_consistency` and `assert_consistent`."""

import platform
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import nn

import hf_padkit
from hf_padkit.check.bench import Bench
from hf_padkit.check.hazards import find_hazards
from hf_padkit.check.launching import launched_world_size, run_on_workers
from hf_padkit.check.noise import FLOAT32_UNIT
from hf_padkit.check.preparing import Preparation
from hf_padkit.check.report import CASE_NAMES, Report
from hf_padkit.check.running import SHARED_CASES, Progress, run_cases, without_a_trace
from hf_padkit.check.subject import Collate, Forward, Subject, dtype_of
from hf_padkit.check.verdicts import fault_without_a_batch
from hf_padkit.errors import PadkitError
from hf_padkit.models.anatomy import config_of, core_of, device_of, unwrap
from hf_padkit.models.probe.twin import can_run_alone
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.tasks import TASKS


def check_consistency(
    model: nn.Module,
    tokenizer: Any = None,
    *,
    inputs: Iterable[Any] | None = None,
    collator: Collate | None = None,
    forward: Forward | None = None,
    cases: Sequence[str] | None = None,
    num_processes: int = 1,
    trainer: bool = False,
    task: str | None = None,
    metric: Any = None,
    max_examples: int = 16,
    max_length: int | None = None,
    layers: bool = False,
    timeout: float = 120,
    progress: Progress | None = None,
) -> Report:
    """Compares each example alone with the same example in batches, and names the cause of any difference.

    Args:
        model: It is left as it was found. A module that is not of Transformers needs `collator` and `forward`.
        tokenizer: Or a processor, for speech. Without one, the inputs are token ids.
        inputs: Texts, pairs, chats, token ids, audio or rows. By default a few built-in ones.
        collator: Your own, from a list of rows to a batch. Adds the `collator` case.
        forward: From the model and a batch to a tensor with a row for each example.
        cases: The names of the cases to run. By default all that the other arguments allow.
        num_processes: Starts this many processes for `accelerate` and `trainer`. Under a launcher, any number above 1
            uses the launcher's processes, and all of them must make the call.
        trainer: Adds the `trainer` case, the only one that computes gradients.
        task: What the labels mean, where the model's class does not tell.
        metric: An `evaluate` module or its name, scored on all the inputs, alone and batched.
        max_examples: How many of the inputs the cases run at most.
        max_length: Cuts longer inputs, with a note. The model's hard limit always does.
        layers: Measures each layer's difference for passing cases too, as a plot needs.
        timeout: The seconds without any progress after which workers count as hung.
        progress: Is called with the name of each step as it begins.
    """
    _check_arguments(model, tokenizer, collator, forward, task, timeout)
    for name, value, least in (("num_processes", num_processes, 1), ("max_examples", max_examples, 2)):
        require_whole_number(name, value, least=least)
    if max_length is not None:
        require_whole_number("max_length", max_length, least=2)
    model, asked, progress = unwrap(model), case_names(cases), progress or (lambda step: None)
    preparation = Preparation(
        model=model,
        tokenizer=tokenizer,
        inputs=_listed(inputs),
        collator=collator,
        forward=forward,
        task=task,
        max_examples=max_examples,
        max_length=max_length,
        with_layers=layers,
    )
    with without_a_trace(model):
        progress("single runs")
        bench = preparation.bench()
        subject, usable = bench.subject, fault_without_a_batch(bench) is None
        scores = None if metric is None else _scores(preparation, subject, metric, progress)
        wanted = {*(asked or _usual_cases(subject)), *["collator"] * (collator is not None and not asked)}
        wanted |= {*["trainer"] * trainer, *["accelerate"] * (num_processes > 1)}
        names = [name for name in CASE_NAMES if name in wanted]
        shared = [name for name in names if name in SHARED_CASES and num_processes > 1 and usable]
        results, hazards = run_cases(bench, [name for name in names if name not in shared], progress)
        if usable and isinstance(subject, Subject) and forward is None and set(names) - {"collator", *SHARED_CASES}:
            progress("hazards")
            hazards = find_hazards(bench) + hazards
        if shared:
            if launched_world_size() > 1:
                more = run_cases(bench, shared, progress, together=True)
            else:
                progress(f"{' and '.join(shared)} on {num_processes} processes")
                more = run_on_workers(subject, shared, num_processes, timeout)
            results, hazards = results + more[0], hazards + more[1]
    name = getattr(config_of(model), "name_or_path", None) or type(model).__name__
    notes = preparation.notes + _notes_on_precision(bench)
    return Report(name, _environment(bench), results, hazards, bench.native.noise, notes, scores)


def assert_consistent(model: nn.Module, tokenizer: Any = None, **options: Any) -> Report:
    """`check_consistency` for a test suite: raises AssertionError, with the causes and fixes, unless it is `ok`."""
    __tracebackhide__ = True
    report = check_consistency(model, tokenizer, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report


def _check_arguments(model: Any, tokenizer: Any, collator: Any, forward: Any, task: Any, timeout: float) -> None:
    if not isinstance(model, nn.Module) or isinstance(tokenizer, str):
        raise PadkitError("Pass a loaded model and tokenizer. To check one by name, run `padkit check-consistency`.")
    if not can_run_alone(unwrap(model)):
        raise PadkitError("The model's weights are sharded or absent. Check a whole copy, loaded on one device.")
    for name, function in {"collator": collator, "forward": forward}.items():
        if function is not None and (not callable(function) or isinstance(function, type)):
            raise PadkitError(f"{name} is {function!r:.60}. Pass a function, or an instance that can be called.")
    if task not in (None, *TASKS):
        raise PadkitError(f"task is {task!r}. Use one of {', '.join(TASKS)}.")
    if not timeout > 0:
        raise PadkitError(f"timeout is {timeout!r}. Use a positive number of seconds.")


def case_names(cases: Sequence[str] | None) -> list[str]:
    names = [cases] if isinstance(cases, str) else list(cases or ())
    if unknown := [name for name in names if name not in CASE_NAMES]:
        raise PadkitError(f"There is no case called {unknown[0]!r}. The cases are {', '.join(CASE_NAMES)}.")
    if cases is not None and not names:
        raise PadkitError("cases is empty. Name at least one, or leave it out.")
    return names


def _listed(inputs: Iterable[Any] | None) -> list[Any] | None:
    if inputs is None:
        return None
    rows = [] if isinstance(inputs, str | Mapping) else list(inputs)
    if len(rows) < 2:
        raise PadkitError("A batch needs at least two inputs. Pass a list of them, of different lengths.")
    return rows


def _usual_cases(subject: Any) -> Sequence[str]:
    if subject.forward is None and isinstance(subject, Subject):
        return CASE_NAMES[: CASE_NAMES.index("collator")]
    # A `forward` of the user's own is written for one layout.
    return ["collator" if subject.collator else "right_padding"]


def _scores(preparation: Preparation, subject: Any, metric: Any, progress: Progress) -> dict[str, Any]:
    from hf_padkit.check.scores import score

    if not isinstance(subject, Subject) or subject.forward is not None or preparation.inputs is None:
        raise PadkitError("A metric needs labelled data, and a Transformers model without forward=. Pass the data.")
    progress("metric")
    return score(subject, preparation.all_examples, metric)


def _notes_on_precision(bench: Bench[Any]) -> list[str]:
    if bench.finest.tolerance > bench.finest.size / 2 > 0:
        return ["Rounding moves this model's outputs so far that only gross faults and leaks can be told from it."]
    if bench.native.unit <= FLOAT32_UNIT:
        return []
    if bench.finest is bench.native:
        return ["The model cannot run in float32, so a fault smaller than its rounding noise may go unseen."]
    return [
        f"Half precision could hide a fault, so batches also run in float32 (noise floor {bench.finest.noise:.2g})."
    ]


def _environment(bench: Bench[Any]) -> dict[str, Any]:
    model = bench.subject.model
    return {
        "architecture": type(core_of(model)).__name__,
        "task": getattr(bench.subject, "task", None),
        "dtype": str(dtype_of(model)).removeprefix("torch."),
        "device": str(device_of(model)),
        "attention": getattr(config_of(model), "_attn_implementation", None),
        "examples": len(bench.members),
        "padkit": hf_padkit.__version__,
        "transformers": transformers.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
