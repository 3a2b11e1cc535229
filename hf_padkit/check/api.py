"""`check_consistency` and `assert_consistent`: which cases run, and in which processes."""

import platform
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, TypeAlias, cast

import numpy as np
import torch
import transformers
from torch import nn

import hf_padkit
from hf_padkit.check.cases.bitwise_case import check_bitwise
from hf_padkit.check.cases.collator_case import check_collator
from hf_padkit.check.cases.forward_cases import KINDS, check_layout, check_loss
from hf_padkit.check.cases.generate_case import check_generate
from hf_padkit.check.cases.hazards import find_hazards
from hf_padkit.check.cases.saving_cases import check_score, check_unpad
from hf_padkit.check.diagnosis.single_runs import Comparison
from hf_padkit.check.diagnosis.verdicts import AnyComparison, case_of, fault_without_a_batch, skipped
from hf_padkit.check.functions.checking import check_function
from hf_padkit.check.functions.runs import Function
from hf_padkit.check.inputs.preparing import Preparation, length_of, spread_over_lengths
from hf_padkit.check.inputs.subject import Collate, CustomSubject, Forward, Preprocessor, Subject, dtype_of
from hf_padkit.check.processes.launching import launched_world_size, run_on_workers
from hf_padkit.check.report import CASE_NAMES, USUAL_CASES, Report, Results
from hf_padkit.compat.transformers_internals import attention_of
from hf_padkit.errors import PadkitError
from hf_padkit.models.conditions import can_run_alone
from hf_padkit.models.introspection import config_of, core_of, device_of, image_tokens_of, unwrap
from hf_padkit.models.isolation import quietly
from hf_padkit.models.restoring import evaluating, keeping_rng, keeping_state, seed_rng
from hf_padkit.models.vision_tower import shortened_vision_tower
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.tables import listed_rows
from hf_padkit.tasks import task_named

Progress = Callable[[str], object]
Checked: TypeAlias = "nn.Module | transformers.Trainer | Callable[[list[Any]], object]"

_SHARED_CASES = ("trainer", "accelerate")
"""The cases that several processes run together."""
_METRIC_NEEDS = "A metric needs labelled data, and a Transformers model without forward=. Pass the data."
_CHECKS = {
    "generate": check_generate,
    "loss": check_loss,
    "score": check_score,
    "unpad": check_unpad,
    "bitwise": check_bitwise,
    "collator": check_collator,
}


def check_consistency(
    model: Checked,
    tokenizer: Preprocessor = None,
    *,
    inputs: Iterable[object] | None = None,
    collator: Collate | None = None,
    forward: Forward | None = None,
    cases: Sequence[str] | None = None,
    num_processes: int = 1,
    trainer: bool = False,
    task: str | None = None,
    metric: object = None,
    max_examples: int = 16,
    max_length: int | None = None,
    layers: bool = False,
    timeout: float = 120,
    progress: Progress | None = None,
    columns: Mapping[str, str] | None = None,
    train_on: Literal["all", "last"] = "all",
    bitwise: bool = False,
) -> Report:
    """Compares each example alone with the same example in batches, and names the cause of any difference.

    Args:
        model: It is left as it was found. A module that is not of Transformers needs `collator` and `forward`.
            Or a function from a list of inputs to one result for each, which takes only `inputs` and `max_examples`.
            Or a Trainer, whose first batches are checked without an optimizer step, and takes only `max_examples`.
        tokenizer: Or a processor, for images or speech. Without one, the inputs are token ids.
        inputs: Texts, pairs, chats, token ids, audio or rows. By default a few built-in ones.
        collator: Your own, from a list of tokenized or raw rows to a batch. Adds the `collator` case.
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
        columns, train_on: How raw rows are read, as in `encode`.
        bitwise: Adds the `bitwise` case, which allows no difference at all under `bitwise=True`.

    Returns:
        A `Report`. A failed case does not raise.

    Raises:
        PadkitError: Where nothing could be checked: a bad argument, a model that cannot run one example, a lost worker.

    Example:
        >>> report = check_consistency(model, tokenizer, cases=["left_padding"])
        >>> report.ok, report.hazards[0].name
        (True, 'left_without_positions')
    """
    for name, value, least in (("num_processes", num_processes, 1), ("max_examples", max_examples, 2)):
        require_whole_number(name, value, least=least)
    if max_length is not None:
        require_whole_number("max_length", max_length, least=2)
    for_a_model: dict[str, object] = {"tokenizer": tokenizer, "collator": collator, "forward": forward, "cases": cases}
    for_a_model |= {"metric": metric, "max_length": max_length, "columns": columns, "num_processes": num_processes > 1}
    for_a_model |= {
        "task": task,
        "trainer": trainer,
        "layers": layers,
        "bitwise": bitwise,
        "train_on": train_on != "all",
    }
    # Whoever holds a Trainer has imported its module, and nobody else should wait for that.
    if "transformers.trainer" in sys.modules and isinstance(model, transformers.Trainer):
        _refuse_any(for_a_model | {"inputs": inputs}, "A Trainer is checked with its own data, collator and loss")
        return _report_on_a_trainer(model, max_examples)
    if callable(model) and not isinstance(model, nn.Module | type):
        _refuse_any(for_a_model, "A function is checked as it is, on inputs=")
        return _report_on_a_function(model, _listed(inputs), max_examples)
    _check_arguments(model, tokenizer, collator, forward, timeout)
    model, asked, progress = unwrap(cast(nn.Module, model)), case_names(cases), progress or (lambda step: None)
    listed, named = _listed(inputs), task_named(task)
    reader = RowReader(tokenizer, columns=columns, chats=ChatSettings(train_on))
    preparation = Preparation(model, tokenizer, listed, collator, forward, named, max_examples, max_length, reader)
    with without_a_trace(model), nullcontext(False) if metric else shortened_vision_tower(model) as shortened:
        progress("single runs")
        comparison = _single_runs(preparation, layers)
        subject, usable = comparison.subject, fault_without_a_batch(comparison) is None
        scores = None
        if metric is not None:
            from hf_padkit.check.cases.metric_case import metric_scores

            if not isinstance(subject, Subject) or forward is not None or inputs is None:
                raise PadkitError(_METRIC_NEEDS)
            progress("metric")
            scores = metric_scores(subject, preparation.all_examples, metric)
        wanted = {*(asked or _usual_cases(subject)), *["collator"] * (collator is not None and not asked)}
        wanted |= {*["trainer"] * trainer, *["accelerate"] * (num_processes > 1), *["bitwise"] * bitwise}
        names = [name for name in CASE_NAMES if name in wanted]
        shared = [name for name in names if name in _SHARED_CASES and num_processes > 1 and usable]
        results, hazards = run_cases(comparison, [name for name in names if name not in shared], progress)
        if usable and isinstance(subject, Subject) and forward is None and set(names) & {*USUAL_CASES}:
            progress("hazards")
            hazards = find_hazards(cast(Comparison[Subject], comparison)) + hazards
        if shared:
            if launched_world_size() > 1:
                more = run_cases(comparison, shared, progress, together=True)
            else:
                progress(f"{' and '.join(shared)} on {num_processes} processes")
                more = run_on_workers(subject, shared, num_processes, timeout)
            results, hazards = results + more[0], hazards + more[1]
    name = getattr(config_of(model), "name_or_path", None) or type(model).__name__
    notes = preparation.notes + _notes_on_precision(comparison)
    if shortened and isinstance(subject, Subject) and subject.sees_images:
        notes.append("The vision tower treats each image alone, so only its first layer is run.")
    return Report(name, _environment(comparison), results, hazards, comparison.native.noise, notes, scores)


def assert_consistent(model: Checked, tokenizer: Preprocessor = None, **options: Any) -> Report:
    """`check_consistency` for a test suite.

    Args:
        model, tokenizer, **options: As for `check_consistency`.

    Returns:
        The `Report`, which is `ok`.

    Raises:
        AssertionError: With the causes and fixes, unless the report is `ok`.
        PadkitError: As `check_consistency`.

    Example:
        >>> assert_consistent(model, inputs=[[464, 46412], [3260, 257, 890]], cases=["loss"]).ok
        True
    """
    __tracebackhide__ = True
    report = check_consistency(model, tokenizer, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report


def _refuse_any(arguments: Mapping[str, object], because: str) -> None:
    if given := [name for name, value in arguments.items() if value is not None and value is not False]:
        raise PadkitError(f"{because}, so leave out {given[0]}.")


def _report_on_a_function(given: Callable[[list[Any]], object], inputs: list[object] | None, most: int) -> Report:
    if inputs is None:
        raise PadkitError("To check a function, pass inputs=, a list of some that it takes, of different lengths.")
    numbers = spread_over_lengths(list(map(length_of, inputs)), most)
    with _keeping_every_generator(), quietly(), warnings.catch_warnings(action="ignore"):
        function = Function(given, [inputs[number] for number in numbers], numbers)
        case, baseline = check_function(function)
    notes = [f"Checked {len(numbers)} of the {len(inputs):,} inputs."] * (len(numbers) < len(inputs))
    if len(set(function.lengths)) == 1:
        notes.append("The inputs seem to have one length, so a fault of the padding may go unseen.")
    name = getattr(given, "__qualname__", type(given).__name__)
    setting = _setting("function", function.model if len(function.model) else None, len(numbers))
    return Report(name, setting, [case], [], baseline.noise, notes)


def _report_on_a_trainer(trainer: "transformers.Trainer", max_examples: int) -> Report:
    from hf_padkit.check.trainers.checking import check_trainer

    with _keeping_every_generator(), without_a_trace(unwrap(trainer.model)):
        cases, comparison = check_trainer(trainer, max_examples)
    if comparison is None:
        return Report(type(trainer).__name__, _setting("trainer", trainer.model, 0), cases, [], 0.0)
    setting, notes = _environment(comparison) | {"subject": "trainer"}, _notes_on_precision(comparison)
    return Report(type(trainer).__name__, setting, cases, [], comparison.native.noise, notes)


@contextmanager
def _keeping_every_generator() -> Iterator[None]:
    states, devices = (random.getstate(), np.random.get_state()), torch.cuda.device_count()
    try:
        with torch.random.fork_rng(range(devices if torch.cuda.is_initialized() else 0)):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _check_arguments(model: object, tokenizer: object, collator: object, forward: object, timeout: float) -> None:
    if not isinstance(model, nn.Module) or isinstance(tokenizer, str):
        raise PadkitError(
            "Pass a loaded model, a function or a Trainer. To check one by name, run `padkit check-consistency`."
        )
    if not can_run_alone(unwrap(model)):
        raise PadkitError("The model's weights are sharded or absent. Check a whole copy, loaded on one device.")
    for name, function in {"collator": collator, "forward": forward}.items():
        if function is not None and (not callable(function) or isinstance(function, type)):
            raise PadkitError(f"{name} is {function!r:.60}. Pass a function, or an instance that can be called.")
    if not timeout > 0:
        raise PadkitError(f"timeout is {timeout!r}. Use a positive number of seconds.")


def case_names(cases: Sequence[str] | None) -> list[str]:
    names = [cases] if isinstance(cases, str) else list(cases or ())
    if unknown := [name for name in names if name not in CASE_NAMES]:
        raise PadkitError(f"There is no case called {unknown[0]!r}. The cases are {', '.join(CASE_NAMES)}.")
    if cases is not None and not names:
        raise PadkitError("cases is empty. Name at least one, or leave it out.")
    return names


def _listed(inputs: Iterable[object] | None) -> list[object] | None:
    if inputs is None:
        return None
    rows = [] if isinstance(inputs, str) else listed_rows(inputs)
    if len(rows) < 2:
        raise PadkitError("A batch needs at least two inputs. Pass a list of them, of different lengths.")
    return rows


def _single_runs(preparation: Preparation, layers: bool) -> AnyComparison:
    subject = preparation.subject()
    try:
        return Comparison(subject, with_layers=layers)
    except PadkitError:
        if preparation.inputs is not None or isinstance(subject, CustomSubject):
            raise
    # Some models pool or convolve more tokens than the shortest built-in text has.
    return Comparison(preparation.subject(stretch=5), with_layers=layers)


def _usual_cases(subject: Subject | CustomSubject) -> Sequence[str]:
    if subject.forward is None and isinstance(subject, Subject):
        return USUAL_CASES
    # A `forward` of the user's own is written for one layout.
    return ["collator" if subject.collator else "right_padding"]


def _notes_on_precision(comparison: AnyComparison) -> list[str]:
    if comparison.finest.tolerance > comparison.finest.size / 2 > 0:
        return ["Rounding moves this model's outputs so far that only gross faults and leaks can be told from it."]
    if not comparison.native.is_half:
        return []
    if comparison.finest is comparison.native:
        return ["The model cannot run in float32, so a fault smaller than its rounding noise may go unseen."]
    noise = comparison.finest.noise
    return [f"Half precision could hide a fault, so batches also run in float32 (noise floor {noise:.2g})."]


def _environment(comparison: AnyComparison) -> dict[str, object]:
    subject = comparison.subject
    examples = subject.examples if isinstance(subject, Subject) else []
    return _setting("model", subject.model, len(comparison.members)) | {
        "task": subject.task.name if isinstance(subject, Subject) else None,
        "longest": max((one.length for one in examples if "input_ids" in one.inputs), default=None),
        "with_images": sum(bool(one.images) for one in examples) if image_tokens_of(subject.model) else None,
    }


def _setting(subject: str, model: nn.Module | None, examples: int) -> dict[str, object]:
    return {
        "subject": subject,
        "architecture": None if model is None else type(core_of(model)).__name__,
        "task": None,
        "dtype": None if model is None else str(dtype_of(model)).removeprefix("torch."),
        "device": None if model is None else str(device_of(model)),
        "attention": None if model is None else attention_of(config_of(model)),
        "examples": examples,
        "longest": None,
        "with_images": None,
        "padkit": hf_padkit.__version__,
        "transformers": transformers.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


@contextmanager
def without_a_trace(model: nn.Module) -> Iterator[None]:
    """The check makes many wrong batches on purpose, so what is said about them is of no use to the user."""
    silence = warnings.catch_warnings(action="ignore")
    with quietly(), silence, torch.inference_mode(False), keeping_rng(model), evaluating(model), keeping_state(model):
        seed_rng(model, 0)
        yield


def run_cases(
    comparison: Comparison[Any], names: Sequence[str], progress: Progress, *, together: bool = False
) -> Results:
    """With `together`, every process of a launched group must make the same call."""
    cases, hazards = [], []
    broken = fault_without_a_batch(comparison)
    for name in names:
        progress(name)
        if reason := _why_not(comparison.subject, name, together):
            case = skipped(name, reason)
        elif broken is not None:
            case = case_of(comparison, name, *broken)
        elif name in _SHARED_CASES:
            # Importing Trainer takes seconds, which the default check should not pay.
            from hf_padkit.check.cases.shared_cases import check_shared

            case, found = check_shared(comparison, name, together)
            hazards += found
        else:
            case = check_layout(comparison, name) if name in KINDS else _CHECKS[name](comparison)
        cases.append(case)
    return cases, hazards


def _why_not(subject: Subject | CustomSubject, name: str, together: bool) -> str | None:
    if name == "accelerate" and not together:
        return "There is only one process. Ask for more with num_processes."
    if isinstance(subject, CustomSubject) and name not in ("collator", "accelerate"):
        return "Only the collator knows how to batch for this module."
    if subject.forward is not None and name in ("generate", "loss", "score", "unpad", "bitwise", "trainer"):
        return "With forward=, only its output is checked."
    return None
