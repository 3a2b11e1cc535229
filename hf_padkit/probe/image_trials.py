"""The trials of the layouts again, on rows with images. Only a processor or a user's row can supply their fields."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import nn

from hf_padkit.collate.collation import Collation
from hf_padkit.errors import PadkitError, describe
from hf_padkit.layout.record import KIND_NAMES, Kind, as_tensors
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.models.introspection import device_of, main_output
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.restoring import overriding
from hf_padkit.models.tolerance import Reference, Results
from hf_padkit.models.vision_tower import shortened_vision_tower
from hf_padkit.probe import trials
from hf_padkit.probe.cache import rules_for
from hf_padkit.probe.session import Probe
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import Row
from hf_padkit.rows.media.images import IMAGES, TOKEN_TYPES
from hf_padkit.rows.media.vision import Vision

# Height and width. They are unequal, so that tiles, pixel masks and grids differ between the rows.
_SIZES = ([(56, 112)], [(140, 84), (60, 60)])
_QUESTIONS = ("What is this?", "Which of these two is the brighter one?")
_TEXT_KEPT = 8


def made_up_rows(vision: Vision, answer: str | None = None) -> list[Row]:
    """One row with an image, and one with two."""
    from PIL import Image

    rows = []
    for sizes, question in zip(_SIZES, _QUESTIONS, strict=True):
        colours = (np.random.default_rng(size).integers(256, size=(3, 3, 3), dtype=np.uint8) for size in sizes)
        images = [Image.fromarray(one).resize(size[::-1]) for one, size in zip(colours, sizes, strict=True)]
        chat = [{"role": "user", "content": question}, *[{"role": "assistant", "content": answer}] * bool(answer)]
        text = {"prompt": "".join(vision.placeholders[:1] * len(images)) + question} | (
            {"completion": answer} if answer else {}
        )
        rows.append(({"messages": chat} if vision.template_options else text) | {IMAGES: images})
    return rows


def with_few_tiles(vision: Vision) -> AbstractContextManager[None]:
    """Some processors enlarge every image and cut it into a dozen tiles."""
    splits = getattr(getattr(vision.processor, "image_processor", None), "do_image_splitting", False)
    return overriding(vision.processor.image_processor, do_image_splitting=False) if splits else nullcontext()


def measure_with_images(model: nn.Module, collation: Collation, kind: str, examples: Iterable[Example] = ()) -> None:
    """Adds to the model's rules the verdict of one trial of a layout, and of right padding where that fails."""
    if (trial := ImageTrial.of(collation, examples)) is not None:
        for name in dict.fromkeys([kind, "right"]):
            if rules_for(model, [trial.named(name, trial.of_layout(name))]).with_images(name).safe:
                return


@dataclass(eq=False)
class ImageTrial:
    collation: Collation
    given: Sequence[Example]

    def __post_init__(self) -> None:
        self.samples, self._singles = cache(self._samples), cache(self._each_alone)

    @classmethod
    def of(cls, collation: Collation, examples: Iterable[Example]) -> "ImageTrial | None":
        given = sorted((one for one in examples if IMAGES in one), key=lambda one: len(one["input_ids"]))
        plain = Collation(
            tokenizer=collation.tokenizer, rules=collation.rules, task=collation.task, head=collation.head, use="run"
        )
        return cls(plain, given) if given or plain.reader.vision.is_on else None

    @staticmethod
    def named(name: str, trial: trials.Trial) -> trials.Trial:
        def with_images(probe: Probe) -> Verdict:
            with shortened_vision_tower(probe.model):
                return trial(probe)

        with_images.__name__ = f"{name} with images"
        return with_images

    def of_layout(self, name: str) -> trials.Trial:
        kind: Kind = "right" if name == "right" else "left" if name == "left" else "flat"

        def trial(probe: Probe) -> Verdict:
            of_text = probe.verdict(getattr(trials, name))
            if not of_text.safe and kind == "flat":
                return of_text
            if not self.samples():
                return Verdict("unknown", "no row with an image could be made")
            # PaliGemma cannot pad plain text, but the token types of its images give it a proper mask.
            examples, reference = self._singles(probe, with_text=of_text.safe)
            of_text = (
                of_text if of_text.safe else Verdict(positions=kind == "left" and probe.verdict(trials.positions).safe)
            )
            verdict = Verdict("length_dependent", "its own positions would count the tokens before a row")
            for recipe in _recipes(probe, of_text, kind):
                rules = replace(
                    probe.rules,
                    verdicts=probe.rules.verdicts | {"flat with images": recipe, f"{kind} with images": recipe},
                )
                try:
                    with padkit_attention(probe.model) if name == "flat_on_padkit" else nullcontext():
                        if reference.agrees(self._run(probe, rules, examples, kind)):
                            return recipe
                    verdict = Verdict(
                        "wrong_position_ids", f"rows with images get other results under {KIND_NAMES[kind]}"
                    )
                except Exception as error:
                    verdict = Verdict("examples_leak", f"a batch with images fails with {describe(error)}")
            return verdict

        return trial

    def _samples(self) -> list[Example]:
        vision = self.collation.reader.vision
        with suppress(PadkitError, ImportError), with_few_tiles(vision):
            if vision.is_on:
                return self.collation.prepare(made_up_rows(vision))
        # The one with the fewest image tokens, and the next that has more.
        by_size = {int(np.isin(one["input_ids"], one[IMAGES].token_ids).sum()): one for one in reversed(self.given)}
        chosen = [by_size[size] for size in sorted(by_size)[:2]]
        return [self._shortened(one, _TEXT_KEPT + 3 * at) for at, one in enumerate((chosen * 2)[:2])]

    def _shortened(self, example: Example, text: int) -> Example:
        table = self.collation.table(
            [{name: example[name] for name in example.keys() & {"input_ids", IMAGES, *TOKEN_TYPES}}]
        )
        kept = example[IMAGES].spared(example["input_ids"])
        kept[-text:] = True
        return table.keeping(kept).examples()[0]

    def _each_alone(self, probe: Probe, with_text: bool) -> tuple[list[Example], Reference]:
        first, second = self.samples()
        examples = [first, *self.collation.prepare([probe.inputs.example(5)] * with_text), second]

        def alone() -> Results:
            return [result for one in examples for result in self._run(probe, probe.rules, [one], "right")]

        return examples, probe.inputs.reference(alone, probe.rounding)

    def _run(self, probe: Probe, rules: ModelRules, examples: Sequence[Example], kind: Kind) -> Results:
        collation = replace(self.collation, rules=rules)
        batch, layout, _ = collation.lay_out(collation.joined(examples), kind)
        if probe.inputs.has_targets:
            batch["decoder_input_ids"] = np.tile(probe.singles.targets[0], (len(examples), 1))
        output: torch.Tensor = main_output(probe.model(**as_tensors(batch, device_of(probe.model))))
        return layout.split(output) if rules.output == "tokens" and output.shape[:2] == layout.shape else list(output)


def _recipes(probe: Probe, of_text: Verdict, kind: Kind) -> Iterator[Verdict]:
    """With the positions of plain text, and with the model's own."""
    # Positions on three axes equal the plain ones for the smallest image, so a trial might miss the difference.
    if of_text.positions and not any(hasattr(module, "get_rope_index") for module in probe.model.modules()):
        yield of_text
    if not (of_text.positions and probe.rules.length_faults):
        yield replace(of_text, positions=False)
