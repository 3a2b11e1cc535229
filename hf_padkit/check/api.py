"""`check_consistency` and `assert_consistent`: which cases run, and in which processes."""

import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Literal, TypeAlias, cast

import torch
import transformers
from torch import nn
from transformers import Trainer

import hf_padkit
from hf_padkit.check.cases.collator import check_collator, metric_scores
from hf_padkit.check.cases.entry_points import check_bitwise, check_predict, check_score, check_unpad
from hf_padkit.check.cases.forward import check_layout, check_loss
from hf_padkit.check.cases.generation import check_generate
from hf_padkit.check.cases.hazards import find_hazards
from hf_padkit.check.cases.own_code import check_own_code
from hf_padkit.check.cases.own_trainer import check_accumulation, check_examples, check_labels, trainer_comparison
from hf_padkit.check.cases.training import check_accelerate, check_training
from hf_padkit.check.comparison import Comparison, runs_modules
from hf_padkit.check.diagnosis import case_of, fault_without_a_batch, skipped
from hf_padkit.check.inputs import Preparation, function_subject
from hf_padkit.check.launching import launched_world_size, run_on_workers
from hf_padkit.check.report import CASE_NAMES, LAYOUT_CASES, TRAINER_CASES, USUAL_CASES, Case, Hazard, Report, Results
from hf_padkit.check.subjects import Collate, Forward, ModelSubject, Preprocessor, Subject, dtype_of
from hf_padkit.check.trainers import UnreadableError
from hf_padkit.compat.transformers_internals import attention_of
from hf_padkit.errors import PadkitError
from hf_padkit.models.conditions import can_run_alone
from hf_padkit.models.introspection import config_of, core_of, device_of, image_tokens_of, unwrap
from hf_padkit.models.isolation import caught_warnings, private_rng, quietly
from hf_padkit.models.restoring import evaluating, keeping_state
from hf_padkit.models.state import lock_of
from hf_padkit.models.vision_tower import shortened_vision_tower
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.tables import listed_rows
from hf_padkit.sampling.draws import seeded_generators
from hf_padkit.tasks import task_named

Progress = Callable[[str], object]
Checked: TypeAlias = "nn.Module | transformers.Trainer | Callable[[list[Any]], object]"
_SHARED_CASES = ("trainer", "accelerate")
"""The cases that several processes run together."""
_METRIC_NEEDS = "A metric needs labelled data, and a Transformers model without forward=. Pass the data."
_SHORTENED = "The vision tower treats each image alone, so only its first layer is run."
_CHECKS: dict[str, Callable[[Comparison[Any], str], Case]] = {
    **dict.fromkeys(LAYOUT_CASES, check_layout),
    **dict(zip(TRAINER_CASES, (check_examples, check_labels, check_accumulation), strict=True)),
    "generate": check_generate,
    "loss": check_loss,
    "score": check_score,
    "unpad": check_unpad,
    "predict": check_predict,
    "bitwise": check_bitwise,
    "collator": check_collator,
    "function": check_own_code,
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
    """Compare each example alone with the same example in batches, and name the cause of any difference.

    Args:
        model: A model, which is left as it was found. One not of Transformers needs `collator` and `forward`.
            Or a function from a list of inputs to one result for each, which takes only `inputs` and `max_examples`.
            Or a Trainer, whose first batches are checked without an optimizer step, and takes only `max_examples`.
        tokenizer: Or a processor, for images or speech. Without one, the inputs are token ids.
        inputs: Texts, pairs, chats, token ids, audio or rows. By default a few built-in ones.
        collator: Your own, from a list of tokenized or raw rows to a batch. Adds the `collator` case.
        forward: From the model and a batch to a tensor with a row for each example.
        cases: The names of the cases to run. By default all that the other arguments allow.
        num_processes: Starts this many processes for `accelerate` and `trainer`. Under a launcher, any number above 1
            uses the launcher's processes, and all of them must make the call.
        trainer: Adds the `trainer` case: PadkitTrainer's predictions, evaluation loss and whole gradient.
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
    for_a_model |= {"task": task, "trainer": trainer, "layers": layers, "bitwise": bitwise}
    for_a_model["train_on"] = train_on != "all"
    asked, progress = case_names(cases), progress or (lambda step: None)
    with ExitStack() as stack:
        comparison: Comparison[Subject]
        shortened = False
        if isinstance(model, Trainer):
            _refuse_any(for_a_model | {"inputs": inputs}, "A Trainer is checked with its own data, collator and loss")
            stack.enter_context(without_a_trace(unwrap(model.model)))
            try:
                name, comparison = type(model).__name__, trainer_comparison(model, max_examples)
            except UnreadableError as error:
                unread = [skipped(name, str(error)) for name in TRAINER_CASES]
                return Report(type(model).__name__, _environment(model.model, "trainer"), unread, [], 0.0)
        elif callable(model) and not isinstance(model, nn.Module | type):
            _refuse_any(for_a_model, "A function is checked as it is, on inputs=")
            stack.enter_context(without_a_trace(None))
            name = getattr(model, "__qualname__", type(model).__name__)
            comparison = Comparison(function_subject(model, _listed(inputs), max_examples))
        else:
            _check_arguments(model, tokenizer, collator, forward, timeout)
            model = unwrap(cast(nn.Module, model))
            name = getattr(config_of(model), "name_or_path", None) or type(model).__name__
            reader = RowReader(tokenizer, columns=columns, chats=ChatSettings(train_on))
            given = model, tokenizer, _listed(inputs), collator, forward, task_named(task)
            preparation = Preparation(*given, max_examples, max_length, reader, layers)
            stack.enter_context(without_a_trace(model, runs_users_code=bool(collator or forward)))
            shortened = not metric and stack.enter_context(shortened_vision_tower(model))
            progress("single runs")
            comparison = preparation.comparison()
        subject, scores = comparison.subject, None
        if metric is not None:
            if not isinstance(subject, ModelSubject) or forward is not None or inputs is None:
                raise PadkitError(_METRIC_NEEDS)
            progress("metric")
            scores = metric_scores(subject, preparation.all_examples, metric)
        added = {"collator": collator is not None and not asked, "bitwise": bitwise, "trainer": trainer}
        wanted = {*(asked or subject.usual_cases()), *(case for case, is_on in added.items() if is_on)}
        wanted |= {"accelerate"} if num_processes > 1 else set()
        names = [case for case in (*CASE_NAMES, *TRAINER_CASES, "function") if case in wanted]
        results, hazards = _run_everywhere(comparison, names, progress, num_processes, timeout)
    environment = _environment(subject.model if runs_modules(subject) else None, subject.kind, subject)
    notes = subject.notes + _notes_on_precision(comparison)
    notes += [_SHORTENED] if shortened and environment["with_images"] else []
    return Report(name, environment, results, hazards, comparison.native.noise, notes, scores)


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


def _notes_on_precision(comparison: Comparison[Subject]) -> list[str]:
    if comparison.finest.tolerance > comparison.finest.size / 2 > 0:
        return ["Rounding moves this model's outputs so far that only gross faults and leaks can be told from it."]
    if not comparison.native.is_half:
        return []
    if comparison.finest is comparison.native:
        return ["The model cannot run in float32, so a fault smaller than its rounding noise may go unseen."]
    noise = comparison.finest.noise
    return [f"Half precision could hide a fault, so batches also run in float32 (noise floor {noise:.2g})."]


def _environment(model: nn.Module | None, kind: str, subject: Subject | None = None) -> dict[str, object]:
    examples = subject.examples if subject else []
    takes_images = isinstance(subject, ModelSubject) and image_tokens_of(subject.model)
    return {
        "subject": kind,
        "architecture": None if model is None else type(core_of(model)).__name__,
        "task": subject.task.name if isinstance(subject, ModelSubject) else None,
        "dtype": None if model is None else str(dtype_of(model)).removeprefix("torch."),
        "device": None if model is None else str(device_of(model)),
        "attention": None if model is None else attention_of(config_of(model)),
        "examples": len(examples),
        "longest": max((example.length for example in examples if "input_ids" in example.inputs), default=None),
        "with_images": sum(bool(example.images) for example in examples) if takes_images else None,
        "padkit": hf_padkit.__version__,
        "transformers": transformers.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


@contextmanager
def without_a_trace(model: nn.Module | None, *, runs_users_code: bool = True) -> Iterator[None]:
    """Keep the model and the random generators as they are, and hide what is said about the check's wrong batches."""
    with quietly(), caught_warnings(), ExitStack() as stack:
        if runs_users_code:  # which may seed the process's generators, and count on that
            devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            stack.enter_context(torch.random.fork_rng(devices))
            stack.enter_context(seeded_generators(0))
        else:
            stack.enter_context(private_rng())
        if model is not None:
            for context in (lock_of(model), torch.inference_mode(False), evaluating(model), keeping_state(model)):
                stack.enter_context(context)
        yield


def _run_everywhere(
    comparison: Comparison[Any], names: Sequence[str], progress: Progress, num_processes: int, timeout: float
) -> Results:
    """Run each case in this process or on several, and look for the hazards."""
    subject, is_usable = comparison.subject, fault_without_a_batch(comparison) is None
    shared = [name for name in names if name in _SHARED_CASES and num_processes > 1 and is_usable]
    cases, hazards = run_cases(comparison, [name for name in names if name not in shared], progress)
    if is_usable and set(names) & {*USUAL_CASES} and subject.why_not("hazards") is None:
        progress("hazards")
        hazards = find_hazards(comparison) + hazards
    more: Results = [], []
    if shared and launched_world_size() > 1:
        more = run_cases(comparison, shared, progress, launched_world_size())
    elif shared:
        progress(f"{' and '.join(shared)} on {num_processes} processes")
        more = run_on_workers(subject, shared, num_processes, timeout)
    return cases + more[0], list({hazard.name: hazard for hazard in hazards + more[1]}.values())


def run_cases(comparison: Comparison[Any], names: Sequence[str], progress: Progress, world_size: int = 1) -> Results:
    """With a `world_size` above 1, every process of a launched group must make the same call."""
    cases, hazards = list[Case](), list[Hazard]()
    broken = fault_without_a_batch(comparison)
    for name in names:
        progress(name)
        if reason := comparison.subject.why_not(name):
            case = skipped(name, reason)
        elif broken is not None:
            case = case_of(comparison, name, *broken)
        elif name in ("stock_trainer", "trainer"):
            [case], found = check_training(comparison, name, world_size)
            hazards += found
        elif name == "accelerate":
            case = check_accelerate(comparison, name, world_size)
        else:
            case = _CHECKS[name](comparison, name)
        cases.append(replace(case, world_size=world_size))
    return cases, hazards
