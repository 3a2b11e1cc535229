"""Batch variable-length sequences for Transformers. Batching changes the speed, never the result."""

from importlib import import_module
from typing import TYPE_CHECKING

from hf_padkit.collator import when_made as _when_a_collator_is_made
from hf_padkit.compat.pickling import resolve_retired_modules as _resolve_retired_modules
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.models.attention.registration import register_attention as _register_attention
from hf_padkit.training.trainer_patch import install as _patch_trainer

if TYPE_CHECKING:
    from hf_padkit.check.api import assert_consistent, check_consistency
    from hf_padkit.check.report import Report
    from hf_padkit.collator.pad_token import ensure_pad_token
    from hf_padkit.collator.unified import UnifiedCollator
    from hf_padkit.engine.explanation import Explanation
    from hf_padkit.engine.prefix_cache import PrefixCache
    from hf_padkit.explaining import explain
    from hf_padkit.generation.generating import Generation, generate, generate_iter
    from hf_padkit.generation.left_padding import left_pad, position_ids_from_mask
    from hf_padkit.inference.choosing import Choice, choose, choose_iter
    from hf_padkit.inference.prediction import predict, predict_iter
    from hf_padkit.inference.scoring import Score, score, score_iter
    from hf_padkit.layout.pooling import pool
    from hf_padkit.rows.encoding import encode
    from hf_padkit.rows.lengths import sequence_lengths
    from hf_padkit.sampling.sampler import LengthGroupedBatchSampler
    from hf_padkit.sampling.stream import LengthGroupedStream
    from hf_padkit.training.metrics import make_compute_metrics
    from hf_padkit.training.trainer import PadkitTrainer, PadkitTrainerMixin
    from hf_padkit.unpadding.installing import unpad

__version__ = "0.3.0"

__all__ = [
    "Choice",
    "Explanation",
    "Generation",
    "LengthGroupedBatchSampler",
    "LengthGroupedStream",
    "PadkitError",
    "PadkitTrainer",
    "PadkitTrainerMixin",
    "PadkitWarning",
    "PrefixCache",
    "Report",
    "Score",
    "UnifiedCollator",
    "assert_consistent",
    "check_consistency",
    "choose",
    "choose_iter",
    "encode",
    "ensure_pad_token",
    "explain",
    "generate",
    "generate_iter",
    "left_pad",
    "make_compute_metrics",
    "pool",
    "position_ids_from_mask",
    "predict",
    "predict_iter",
    "score",
    "score_iter",
    "sequence_lengths",
    "unpad",
]

# Names load on first use, so that `import hf_padkit` and `padkit --help` do not wait for torch.
_HOMES = {
    "explain": "explaining",
    "Explanation": "engine.explanation",
    "unpad": "unpadding.installing",
    "Score": "inference.scoring",
    "score_iter": "inference.scoring",
    "Choice": "inference.choosing",
    "choose": "inference.choosing",
    "choose_iter": "inference.choosing",
    "PrefixCache": "engine.prefix_cache",
    "predict_iter": "inference.prediction",
    "score": "inference.scoring",
    "Generation": "generation.generating",
    "Report": "check.report",
    "LengthGroupedBatchSampler": "sampling.sampler",
    "LengthGroupedStream": "sampling.stream",
    "PadkitTrainer": "training.trainer",
    "PadkitTrainerMixin": "training.trainer",
    "UnifiedCollator": "collator.unified",
    "assert_consistent": "check.api",
    "check_consistency": "check.api",
    "encode": "rows.encoding",
    "ensure_pad_token": "collator.pad_token",
    "generate": "generation.generating",
    "generate_iter": "generation.generating",
    "left_pad": "generation.left_padding",
    "make_compute_metrics": "training.metrics",
    "pool": "layout.pooling",
    "position_ids_from_mask": "generation.left_padding",
    "predict": "inference.prediction",
    "sequence_lengths": "rows.lengths",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'hf_padkit' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"hf_padkit.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_register_attention()
_resolve_retired_modules()
_when_a_collator_is_made.append(_patch_trainer)
