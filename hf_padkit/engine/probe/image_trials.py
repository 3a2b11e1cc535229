"""The trials of the layouts again, on rows with images. Only a processor or a user's row can supply their fields."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.cache import Measure, rules_for
from hf_padkit.engine.probe.session import Probe, Trial
from hf_padkit.engine.strategies.padded import RIGHT_PADDING, SINGLE_EXAMPLES
from hf_padkit.engine.strategies.strategy import Strategy
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import KIND_NAMES
from hf_padkit.models.image_reuse import ImageReuse
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.patching import patch
from hf_padkit.models.tolerance import Reference, Results, largest_gap
from hf_padkit.models.vision_tower import shortened_vision_tower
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
    return patch(vision.processor.image_processor, do_image_splitting=False) if splits else nullcontext()


def measure_with_images(
    model: nn.Module,
    collation: Collation,
    strategy: Strategy,
    examples: Iterable[Example] = (),
    measure: Measure | None = None,
) -> ModelRules:
    """Gives the model's rules with the verdict of this strategy on images, and of right padding where that fails."""
    images, measure = ImageTrial.of(collation, examples), measure or partial(rules_for, model)
    strategy = strategy if strategy.kind != "right" else RIGHT_PADDING
    tried = dict.fromkeys([strategy, RIGHT_PADDING])
    return measure((), alternatives=[[images.trial_of(one)] for one in tried] if images else ())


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
    def named(name: str, run: Callable[[Probe], Verdict]) -> Trial:
        def with_images(probe: Probe) -> Verdict:
            with shortened_vision_tower(probe.model):
                return run(probe)

        return Trial(f"{name} with images", with_images, "a batch with images")

    def trial_of(self, strategy: Strategy) -> Trial:
        return self.named(strategy.name, partial(self._verdict_of, strategy))

    def reuse(self) -> Trial:
        def verdict(probe: Probe) -> Verdict:
            (first, second), reference = self._singles(probe, with_text=False)
            run = partial(self._run, probe, probe.rules, [first, second, first], RIGHT_PADDING)
            with ImageReuse(probe.model).active():
                reused = run()
            if reference.explains(largest_gap(reused, run())):
                return Verdict()
            return Verdict("unknown", "its images get other features when they are encoded one by one")

        return self.named("reuse", verdict)

    def _verdict_of(self, strategy: Strategy, probe: Probe) -> Verdict:
        of_text = probe.verdict(trials.trials_of(strategy)[0])
        if not of_text.safe and strategy.kind == "flat":
            return of_text
        if not self.samples():
            return Verdict("unknown", "no row with an image could be made")
        # PaliGemma cannot pad plain text, but the token types of its images give it a proper mask.
        examples, reference = self._singles(probe, with_text=of_text.safe)
        if not of_text.safe:
            of_text = Verdict(positions=strategy.kind == "left" and probe.verdict(trials.positions).safe)

        def attempt(candidate: Verdict, probe: Probe) -> Verdict:
            rules = probe.rules.with_verdicts({f"{strategy.name} with images": candidate})
            if reference.agrees(self._run(probe, rules, examples, strategy)):
                return candidate
            reason = f"rows with images get other results under {KIND_NAMES[strategy.kind]}"
            return Verdict("wrong_position_ids", reason)

        verdict = Verdict("length_dependent", "its own positions would count the tokens before a row")
        for candidate in _candidates(probe, of_text):
            one = Trial(strategy.name, partial(attempt, candidate), "a batch with images", "examples_leak")
            if (verdict := probe.run(one)).safe:
                break
        return verdict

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
            return [result for one in examples for result in self._run(probe, probe.rules, [one], SINGLE_EXAMPLES)]

        return examples, probe.inputs.reference(alone, probe.rounding)

    def _run(self, probe: Probe, rules: ModelRules, examples: Sequence[Example], strategy: Strategy) -> Results:
        batch = strategy.lay_out(replace(self.collation, rules=rules), examples, list(range(len(examples))))
        if probe.inputs.has_targets and (target := probe.singles.target) is not None:
            batch = replace(batch, inputs=batch.inputs | {"decoder_input_ids": np.tile(target, (len(examples), 1))})
        return probe.run_pass(batch, rules)[0]


def _candidates(probe: Probe, of_text: Verdict) -> Iterator[Verdict]:
    """Yields the recipe with the positions of plain text, and then the one with the model's own."""
    # Positions on three axes equal the plain ones for the smallest image, so a trial might miss the difference.
    if of_text.positions and not any(hasattr(module, "get_rope_index") for module in probe.model.modules()):
        yield of_text
    if not (of_text.positions and probe.rules.length_faults):
        yield replace(of_text, positions=False)
