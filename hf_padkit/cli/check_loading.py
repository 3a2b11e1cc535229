"""Loads the model to check with the head that it was saved with, and its tokenizer or processor."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import find_adapter_config_file, logging

from hf_padkit.cli.loading import load_pretrained, load_tokenizer
from hf_padkit.errors import PadkitError
from hf_padkit.models.anatomy import input_name_of
from hf_padkit.models.probe.laboratory import quietly

_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
# For each task, its auto classes: for text, and then for speech.
_AUTO_CLASSES = {
    "causal_lm": ["AutoModelForCausalLM"],
    "masked_lm": ["AutoModelForMaskedLM"],
    "seq2seq": ["AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq"],
    "sequence_classification": ["AutoModelForSequenceClassification", "AutoModelForAudioClassification"],
    "token_classification": ["AutoModelForTokenClassification"],
    "question_answering": ["AutoModelForQuestionAnswering"],
    "multiple_choice": ["AutoModelForMultipleChoice"],
    "ctc": ["AutoModelForCTC"],
    "base": ["AutoModel"],
}
_ADAPTER_TASKS = {
    "SEQ_CLS": "sequence_classification",
    "TOKEN_CLS": "token_classification",
    "QUESTION_ANS": "question_answering",
}


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None
    trust_remote_code: bool

    def load_model(
        self, task: str | None, dtype: str, attention: str | None, device: torch.device
    ) -> tuple[Any, list[str]]:
        """The model, and what the user should know about it."""
        if task is not None and task not in _AUTO_CLASSES:
            raise PadkitError(f"--task {task}: use one of {', '.join(_AUTO_CLASSES)}.")
        if dtype not in _DTYPES:
            raise PadkitError(f"--dtype {dtype}: use one of {', '.join(_DTYPES)}.")
        logging.disable_progress_bar()
        options = {"attn_implementation": attention} if attention else {}
        # Weights that the checkpoint lacks must come out the same in every process and every run.
        torch.manual_seed(0)
        with quietly():
            adapter = self._adapter()
            config = self._base(adapter)._load(transformers.AutoConfig, "model")
            task = task or _ADAPTER_TASKS.get(adapter.get("task_type", ""))
            model, loading = self._load(
                _class_for(config, task), "model", dtype=dtype, output_loading_info=True, **options
            )
        missing = sorted(loading["missing_keys"])
        notes = (
            [f"The checkpoint lacks {len(missing)} of the weights, such as {missing[0]}, which are random."]
            if missing
            else []
        )
        return model.to(device), notes

    def load_preprocessor(self, model: Any) -> tuple[Any, list[str]]:
        """None where a folder holds none, since the check can make up token ids and features."""
        try:
            with quietly():
                if input_name_of(model) == "input_ids":
                    return load_tokenizer(
                        self.name, revision=self.revision, trust_remote_code=self.trust_remote_code
                    ), []
                try:
                    return self._load(transformers.AutoProcessor, "processor"), []
                except PadkitError:
                    return self._load(transformers.AutoFeatureExtractor, "feature extractor"), []
        except PadkitError:
            if (base := self._base(self._adapter())) is not self:
                return base.load_preprocessor(model)
            folder = Path(self.name)
            if not folder.is_dir() or any(folder.glob("tokenizer*")) or any(folder.glob("*processor_config.json")):
                raise
            return None, ["The folder has no tokenizer or processor, so the built-in inputs are random."]

    def _adapter(self) -> dict[str, Any]:
        """The settings of the PEFT adapter that is saved here. Transformers loads it onto its base model."""
        with suppress(Exception):  # whatever is wrong with the name, loading the model will say
            return dict(json.loads(Path(find_adapter_config_file(self.name, revision=self.revision)).read_text()))
        return {}

    def _base(self, adapter: dict[str, Any]) -> "Source":
        name = adapter.get("base_model_name_or_path", self.name)
        return self if name in (None, self.name) else replace(self, name=name, revision=None)

    def _load(self, auto_class: Any, what: str, **options: Any) -> Any:
        return load_pretrained(
            auto_class,
            self.name,
            what=what,
            revision=self.revision,
            trust_remote_code=self.trust_remote_code,
            **options,
        )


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


def _class_for(config: Any, task: str | None) -> Any:
    remote = getattr(config, "auto_map", None) or {}
    if task is not None:
        kinds = [getattr(transformers, name) for name in _AUTO_CLASSES[task]]
        fitting = (kind for kind in kinds if kind.__name__ in remote or type(config) in kind._model_mapping)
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
