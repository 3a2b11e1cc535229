"""Loads tokenizers, and models with the head that they were saved with. A failure is explained in one line.

What only a model needs is imported late, which spares `padkit profile` some seconds.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import logging

from hf_padkit.cli.adapters import SavedAdapter
from hf_padkit.cli.terminal import one_line
from hf_padkit.errors import PadkitError
from hf_padkit.rows.media.vision import reads_images

_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
# For each task, its auto classes: for text, and then for images or speech.
_AUTO_CLASSES = {
    "causal_lm": ["AutoModelForCausalLM", "AutoModelForImageTextToText"],
    "masked_lm": ["AutoModelForMaskedLM"],
    "seq2seq": ["AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq"],
    "sequence_classification": ["AutoModelForSequenceClassification", "AutoModelForAudioClassification"],
    "token_classification": ["AutoModelForTokenClassification"],
    "question_answering": ["AutoModelForQuestionAnswering"],
    "multiple_choice": ["AutoModelForMultipleChoice"],
    "ctc": ["AutoModelForCTC"],
    "base": ["AutoModel"],
}


def load_pretrained(
    auto_class: Any, name: str, *, what: str, trust_remote_code: bool = False, **options: object
) -> Any:
    """`auto_class.from_pretrained(name, **options)`. `what` names the thing in messages: "model", "tokenizer"."""
    try:
        # Left unset, trust_remote_code would ask a question on standard input, which may hold the data.
        return auto_class.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    except Exception as error:
        raise PadkitError(f"Cannot load the {what} '{name}': {_reason(error, name)}") from error


def load_tokenizer(name: str, **hub: Any) -> PreTrainedTokenizerBase:
    """`hub`, here and below, is `revision` and `trust_remote_code`."""
    tokenizer = load_pretrained(transformers.AutoTokenizer, name, what="tokenizer", **hub)
    # From a folder with only a config, Transformers builds a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise PadkitError(f"Cannot load the tokenizer '{name}': it has no vocabulary. Save the tokenizer there too.")
    return tokenizer


def with_its_processor(tokenizer: PreTrainedTokenizerBase, name: str, **hub: Any) -> Any:
    """The processor in place of the tokenizer, for a model that reads images."""
    is_named = tokenizer.init_kwargs.get("processor_class") or any(Path(name).glob("*processor_config.json"))
    if not is_named:
        return tokenizer
    processor = load_pretrained(transformers.AutoProcessor, name, what="processor", **hub)
    return processor if reads_images(processor) else tokenizer


def newest_checkpoint(name: str) -> tuple[str, list[str]]:
    """A Trainer's output folder may hold no model but those of its checkpoints."""
    steps = {int(path.name[11:]): path for path in Path(name).glob("checkpoint-*") if path.name[11:].isdecimal()}
    if not steps or any((Path(name) / file).exists() for file in ("config.json", "adapter_config.json")):
        return name, []
    return str(steps[max(steps)]), [f"Checked the folder's newest checkpoint, {steps[max(steps)].name}."]


def load_model(
    name: str, task: str | None, dtype: str, attention: str | None, **hub: Any
) -> tuple["transformers.PreTrainedModel", list[str]]:
    """The model, and what the user should know about it."""
    from hf_padkit.models.isolation import quietly

    if task is not None and task not in _AUTO_CLASSES:
        raise PadkitError(f"--task {task}: use one of {', '.join(_AUTO_CLASSES)}.")
    if dtype not in _DTYPES:
        raise PadkitError(f"--dtype {dtype}: use one of {', '.join(_DTYPES)}.")
    logging.disable_progress_bar()
    options: dict[str, Any] = hub | {"dtype": dtype} | ({"attn_implementation": attention} if attention else {})
    # Weights that the checkpoint lacks must come out the same in every process and every run.
    torch.manual_seed(0)
    with quietly():
        adapter = SavedAdapter.at(name, hub.get("revision"))
        source, what = (adapter.base, f"base model of the adapter '{name}',") if adapter else (name, "model")
        own_revision: dict[str, Any] = {"revision": adapter.base_revision} if adapter else {}
        config = load_pretrained(transformers.AutoConfig, source, what=what, **hub | own_revision)
        model_class = _class_for(config, task or (adapter.task if adapter else None))
        options |= own_revision | (adapter.head_settings() if adapter else {})
        model, loading = load_pretrained(model_class, source, what=what, output_loading_info=True, **options)
        model = adapter.onto(model) if adapter else model
    if missing := sorted(key for key in loading["missing_keys"] if not (adapter and adapter.holds(key))):
        return model, [f"The checkpoint lacks {len(missing)} of the weights, such as {missing[0]}, which are random."]
    return model, []


def load_preprocessor(name: str, model: torch.nn.Module, **hub: Any) -> object:
    """A tokenizer or a processor. None where a folder holds neither, since the check can make up its inputs."""
    from hf_padkit.models.introspection import image_tokens_of, input_name_of
    from hf_padkit.models.isolation import quietly

    try:
        with quietly():
            if input_name_of(model) == "input_ids":
                tokenizer = load_tokenizer(name, **hub)
                return with_its_processor(tokenizer, name, **hub) if image_tokens_of(model) else tokenizer
            with suppress(PadkitError):
                return load_pretrained(transformers.AutoProcessor, name, what="processor", **hub)
            return load_pretrained(transformers.AutoFeatureExtractor, name, what="feature extractor", **hub)
    except PadkitError:
        folder = Path(name)
        if folder.name.startswith("checkpoint-") and any(folder.parent.glob("tokenizer*")):
            return load_preprocessor(str(folder.parent), model, **hub)
        if adapter := SavedAdapter.at(name, hub.get("revision")):
            return load_preprocessor(adapter.base, model, **hub | {"revision": adapter.base_revision})
        if not folder.is_dir() or any(folder.glob("tokenizer*")) or any(folder.glob("*processor_config.json")):
            raise
        return None


def choose_device(name: str | None, processes: int) -> torch.device:
    if name is None:
        on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        needed = int(os.environ.get("LOCAL_WORLD_SIZE", processes))
        name = "cuda" if torch.cuda.device_count() >= needed and not on_cpu else "cpu"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PadkitError(f"--device {name}: it cannot be used here ({str(error).splitlines()[0]}).") from error
    return device


def _class_for(config: PreTrainedConfig, task: str | None) -> Any:
    from hf_padkit.compat.transformers_internals import can_load

    remote = getattr(config, "auto_map", None) or {}
    if task is not None:
        kinds = [getattr(transformers, name) for name in _AUTO_CLASSES[task]]
        fitting = (kind for kind in kinds if kind.__name__ in remote or can_load(kind, config))
        if (kind := next(fitting, None)) is None:
            raise PadkitError(f"--task {task}: Transformers has no such head for a {config.model_type} model.")
        return kind
    saved = (config.architectures or [""])[0]
    for name, target in remote.items():
        if name.startswith("AutoModel") and str(target).endswith(f".{saved}"):
            return getattr(transformers, name)
    # The saved class may have been renamed since, be a user's subclass, or hold several heads for pretraining.
    if saved.endswith("ForPreTraining") or not hasattr(transformers, saved):
        guesses = [
            kinds[0] for kinds in _AUTO_CLASSES.values() if saved.endswith(kinds[0].removeprefix("AutoModel") or "?")
        ]
        if not guesses and saved.endswith(("LMHeadModel", "ForConditionalGeneration")) and config.is_encoder_decoder:
            guesses = ["AutoModelForSeq2SeqLM"]
        return getattr(transformers, guesses[0] if guesses else "AutoModel")
    return getattr(transformers, saved)


def _reason(error: BaseException, name: str) -> str:
    message = one_line(error)
    kinds = _kinds_in_chain(error)
    if "trust_remote_code" in message:
        return "it brings its own Python code. Read that code, then pass --trust-remote-code."
    if Path(name).is_dir():
        return message
    if Path(name).is_file():
        return "that is a file. Name the folder that `save_pretrained` wrote."
    if "GatedRepoError" in kinds:
        return "it is gated. Accept its terms on the Hub, then run `hf auth login`."
    if "RevisionNotFoundError" in kinds:
        return "the Hub has no such revision of it. Check --revision."
    if kinds & {"RepositoryNotFoundError", "HFValidationError"}:
        return "no folder or Hub repository has that name. Check the spelling; for a private one, run `hf auth login`."
    if kinds & {"LocalEntryNotFoundError", "OfflineModeIsEnabled"}:
        return "it is not a folder or in the cache, and the Hub did not supply it. Check the name and the connection."
    return message


def _kinds_in_chain(error: BaseException | None) -> set[str]:
    """Transformers wraps the Hub's telling exceptions in a plain OSError."""
    kinds = set()
    while error is not None:
        kinds.add(type(error).__name__)
        error = error.__cause__ or error.__context__
    return kinds
