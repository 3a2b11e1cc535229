import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, WhisperForConditionalGeneration

from hf_padkit import PadkitError, UnifiedCollator, generate, predict, unpad
from tests.support.counting import record_inputs
from tests.support.vision import KINDS, alone, image_rows, loss_of_the_rows, tiny_vlm
from tests.support.vision_trial import run_vision_trial

pytestmark = pytest.mark.newest


@pytest.mark.parametrize("family", KINDS)
def test_each_row_gets_what_it_gets_alone(family):
    trial = run_vision_trial(family)
    assert not trial.problems
    assert (trial.offered["right"] == trial.generation == "yes") == (family != "mllama")


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl", "gemma3"])
def test_rows_run_flat_and_equal_ids_of_other_images_are_not_shared(family):
    (model, processor), rows = tiny_vlm(family), image_rows(family)
    widths = record_inputs(model.get_decoder().layers[0], lambda states: states.shape[:2])
    results = predict(model, processor, rows)
    assert widths[-1] == (1, sum(map(len, results)))
    assert results[0].shape == results[3].shape and not torch.allclose(results[0], results[3], atol=0.01)


@pytest.mark.parametrize("family", [kind for kind in KINDS if kind != "mllama"])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.filterwarnings("error::hf_padkit.PadkitWarning", "ignore:unpad saves nothing on PaliGemma")
def test_unpad(family, side):
    (model, processor), rows = tiny_vlm(family), image_rows(family)
    batch = UnifiedCollator(processor, model=model, padding_side=side)(rows)
    batch.pop("position_ids", None)
    expected = [model(**alone(processor, row)).logits[0] for row in rows]
    loss = loss_of_the_rows(model, processor, rows)
    with unpad(model), torch.no_grad():  # with gradients, the hook would keep the padding
        widths = record_inputs(model.get_decoder().layers[0], lambda states: states.shape[:2])
        output = model(**batch)
    for logits, real, own in zip(output.logits, batch["attention_mask"].bool(), expected, strict=True):
        torch.testing.assert_close(logits[real], own, atol=1e-3, rtol=0)
    torch.testing.assert_close(output.loss, loss, atol=1e-4, rtol=0)
    assert (widths == [(1, batch["attention_mask"].sum())]) == ("gemma" not in family)


@pytest.mark.pretrained
@pytest.mark.slow
def test_smolvlm_tells_red_from_blue():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    question = [{"role": "user", "content": "What colour is this image? Answer in one word."}]
    rows = [{"messages": question, "images": [Image.new("RGB", (64, 48), colour)]} for colour in ("red", "blue")]
    assert [one.text.strip(" .") for one in generate(model, processor, rows, max_new_tokens=2)] == ["Red", "Blue"]


@pytest.fixture(scope="module")
def whisper():
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    time = np.arange(32_000) / 16_000
    noise = np.random.default_rng(0).normal(0, 0.1, 8000)
    clips = [
        np.sin(2 * np.pi * 440 * time),
        np.zeros(4000),
        np.sin(2 * np.pi * 300 * time**2) * np.sin(9 * time),
        noise,
    ]
    return model, AutoProcessor.from_pretrained("openai/whisper-tiny"), [clip.astype(np.float32) for clip in clips]


def transcript(model, processor, clip, **options):
    features = processor(clip, sampling_rate=16_000, truncation=False, return_tensors="pt")["input_features"]
    return model.generate(features, **options)[0].tolist()


@pytest.mark.pretrained
@pytest.mark.parametrize("options", [{}, {"language": "de", "task": "translate"}, {"language": "en", "num_beams": 2}])
@pytest.mark.slow
def test_each_clip_gets_its_own_transcript_and_leaves_the_batch(whisper, options):
    (model, processor, clips), options, rows = whisper, options | {"max_new_tokens": 8}, []
    hook = model.proj_out.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    results = generate(model, processor, clips, **options)
    hook.remove()
    for clip, result in zip(clips, results, strict=True):
        expected = transcript(model, processor, clip, **options)
        ended = len(expected) < 8
        assert result.token_ids == expected + [processor.tokenizer.eos_token_id] * ended
        assert (result.text, result.finish_reason) == (
            processor.decode(expected, skip_special_tokens=True),
            "eos" if ended else "length",
        )
    if "num_beams" not in options:
        lengths = [len(result.token_ids) for result in results]
        assert rows[-max(lengths) :] == [sum(length > step for length in lengths) for step in range(max(lengths))]


@pytest.mark.pretrained
@pytest.mark.slow
def test_a_long_clip_and_logprobs(whisper):
    model, processor, clips = whisper
    long, options = np.tile(clips[2], 16), {"language": "en", "max_new_tokens": 6}
    results = generate(model, processor, [{"audio": long}, clips[0]], **options)
    expected = transcript(model, processor, long, return_timestamps=True, **options)
    assert results[0].token_ids[: len(expected)] == expected
    [scored] = generate(model, processor, clips[:1], logprobs=True, **options)
    assert scored.token_ids == results[1].token_ids and len(scored.logprobs) == len(scored.token_ids)
    with pytest.raises(PadkitError, match="Prompt 0"):
        generate(model, processor, clips[:1], language="klingon")


@pytest.mark.parametrize("family", ["llava", "llava_next", "smolvlm", "qwen2_vl", "qwen3_vl", "gemma3"])
def test_an_image_that_several_rows_hold_is_encoded_once(family):
    (model, processor), rows = tiny_vlm(family), image_rows(family, (1, 1, 1, 1))
    for row in rows[1:]:
        row["messages"][0]["content"][0]["image"] = rows[0]["messages"][0]["content"][0]["image"].copy()
    expected = [model(**alone(processor, row)).logits[0] for row in rows]
    first_tokens = [
        model.generate(**alone(processor, row, as_prompt=True), max_new_tokens=1)[0, -1:].tolist() for row in rows
    ]
    tower = next(
        part
        for name, part in model.named_modules()
        if "vis" in name and isinstance(part, (torch.nn.Conv2d, torch.nn.Conv3d))
    )
    pixels = record_inputs(tower)
    model(**alone(processor, rows[0]))
    for budget in (None, 1):
        for ours, own in zip(predict(model, processor, rows, max_batch_tokens=budget), expected, strict=True):
            torch.testing.assert_close(ours, own, atol=1e-3, rtol=0)
    prompts = [row["messages"][:1] for row in rows]
    assert [one.token_ids for one in generate(model, processor, prompts, max_new_tokens=1)] == first_tokens
    assert pixels == pixels[:1] * 4
