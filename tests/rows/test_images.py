import base64
import io

import pytest
import torch
from datasets import Dataset, Image, List

from hf_padkit import PadkitError, UnifiedCollator, encode, generate, left_pad, predict, sequence_lengths
from hf_padkit.rows.media import vision
from tests.support.vision import IMAGE, KINDS, alone, image_rows, loss_of_the_rows, picture, tiny_vlm

pytestmark = pytest.mark.newest

PICTURE = picture(24, 16)
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "13 14"}]}


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "11 12"}]}, ANSWER]


def assert_same_batch(ours, expected):
    assert ours.keys() == expected.keys()
    for name, value in expected.items():
        assert torch.equal(ours[name], value), name


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("stored", [False, True])
def test_a_row_gets_the_processors_own_fields_and_labels_on_its_answer(family, stored):
    (model, processor), rows = tiny_vlm(family), image_rows(family, (1, 2))
    collator = UnifiedCollator(processor, model=model)
    for row, given in zip(rows, encode(rows, processor) if stored else rows, strict=True):
        assert_same_batch(collator([given]), alone(processor, row))


def test_every_way_to_give_an_image(tmp_path):
    _, processor = tiny_vlm("smolvlm")
    PICTURE.save(path := tmp_path / "a.png")
    address = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    rows = [
        {"messages": chat({"type": "image", "path": str(path)})},
        {"messages": chat({"type": "image_url", "image_url": {"url": address}})},
        {"messages": chat({"type": "image"}), "images": [path]},
        {"messages": chat({"type": "image", "text": None}), "image": {"bytes": path.read_bytes(), "path": None}},
        {"messages": [{"role": "user", "content": "11 12"}, ANSWER], "images": [PICTURE.convert("RGBA")]},
        {"messages": [{"role": "user", "content": "<image> 11 12"}, ANSWER], "images": [PICTURE]},
        {"prompt": chat()[:1], "completion": "13 14", "image": PICTURE},
        {"instruction": "11 12", "output": "13 14", "images": [str(path)]},
        chat({"type": "image", "image": PICTURE}),
    ]
    for row in rows:
        assert_same_batch(UnifiedCollator(processor)([row]), alone(processor, {"messages": rows[-1]}))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": chat({"type": "image", "url": "https://example.com/a.png"})}, "fetches no URL"),
        ({"messages": chat({"type": "image"}), "images": ["missing.png"]}, "missing.png.* cannot be read"),
        ({"messages": chat({"type": "image"}), "images": [io.BytesIO(b"no").read()]}, "cannot be read"),
        ({"messages": chat({"type": "image"})}, "1 image parts.* 0 in `images`"),
        ({"messages": chat({"type": "image"}), "images": [PICTURE] * 2}, "1 image parts.* 2 in `images`"),
        ({"messages": chat({"type": "text", "text": "<image>"})}, "0 images, but its text has 1"),
        ({"text": "11", "images": [PICTURE]}, "1 images, but its text has 0"),
        ({"messages": chat({"type": "video", "path": "a.mp4"})}, "type `video`"),
        ({"messages": chat(), "videos": ["a.mp4"]}, "`videos`"),
        ({"input_ids": [11, IMAGE]}, "image tokens but no `images`"),
    ],
)
def test_a_bad_row_is_named(row, cause):
    with pytest.raises(PadkitError, match=f"Row 1.*{cause}"):
        UnifiedCollator(tiny_vlm("llava")[1])([{"messages": chat()}, row])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat({"type": "image", "image": PICTURE})},
        {"messages": chat(), "images": ["a.png"]},
        {"text": "11", "image": PICTURE},
        {"input_ids": [11], "images": [PICTURE]},
    ],
)
def test_a_bare_tokenizer_never_drops_an_image(row):
    with pytest.raises(PadkitError, match=r"Row 0 holds an image.*processor"):
        UnifiedCollator(tiny_vlm("llava")[1].tokenizer)([row])


def test_encode_stores_the_images_and_no_pixels(monkeypatch):
    monkeypatch.setattr("hf_padkit.rows.encoding._BATCH_ROWS_WITH_IMAGES", 1)
    (model, processor), rows = tiny_vlm("qwen2_vl"), image_rows("qwen2_vl", (0, 2, 1))
    columns = [{"messages": chat(*({"type": "image"} for _ in row["messages"][0]["content"][1:]))} for row in rows]
    images = [[part["image"] for part in row["messages"][0]["content"][:-1]] for row in rows]
    rows = [{"messages": chat(*({"type": "image", "image": one} for one in own))} for own in images]
    dataset = Dataset.from_list([row | {"images": own} for row, own in zip(columns, images, strict=True)][::-1])
    encoded = encode(dataset.cast_column("images", List(Image())).select([2, 1, 0]), processor)
    assert set(encoded.column_names) == {"input_ids", "attention_mask", "labels", "images"}
    assert sequence_lengths(encoded).tolist() == [alone(processor, row)["input_ids"].shape[1] for row in rows]
    loss = model(**UnifiedCollator(processor, model=model)(list(encoded))).loss
    torch.testing.assert_close(loss, loss_of_the_rows(model, processor, rows))
    processor.image_processor.size["longest_edge"] = 64
    with pytest.raises(PadkitError, match=r"Row 0 has \d+ image tokens.*Encode the rows again"):
        UnifiedCollator(processor)([encoded[1]])


@pytest.mark.parametrize("family", ["llava", "llava_next", "smolvlm", "qwen2_vl", "gemma3"])
@pytest.mark.parametrize("batch_axis", [True, False])
def test_rows_that_were_encoded_by_hand(family, batch_axis):
    (model, processor), raw = tiny_vlm(family), image_rows(family, (1, 0, 1, 1))
    singles = [alone(processor, row) for row in raw]
    rows = [
        {name: value if batch_axis else value.squeeze(0).tolist() for name, value in one.items()} for one in singles
    ]
    for side in ("right", "left"):
        loss = model(**UnifiedCollator(None, model=model, padding_side=side)(rows)).loss
        torch.testing.assert_close(loss, loss_of_the_rows(model, processor, raw), atol=1e-4, rtol=0)
    whole = [{name: cell for name, cell in row.items() if name != "labels"} for row in rows]  # which mark an answer
    last = model(**left_pad(None, whole, model=model)).logits[:, -1]
    for one, logits, own_last in zip(singles, predict(model, None, rows), last, strict=True):
        torch.testing.assert_close(logits, expected := model(**one).logits[0], atol=1e-3, rtol=0)
        torch.testing.assert_close(own_last, expected[-1], atol=1e-3, rtol=0)
    unlabelled = UnifiedCollator(None, model=model)([{name: rows[0][name] for name in rows[0] if name != "labels"}])
    assert IMAGE in unlabelled["input_ids"] and IMAGE not in unlabelled["labels"]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_cut_leaves_every_image_whole(side):
    (model, processor), row = tiny_vlm("gemma3"), image_rows("gemma3")[2]
    processor.tokenizer.truncation_side = side
    batch = UnifiedCollator(processor, model=model, max_length=22, truncation=True)([row])
    assert (batch["input_ids"].shape, int((batch["input_ids"] == IMAGE).sum())) == ((1, 22), 8)
    with pytest.warns(match="were cut"):
        stored = UnifiedCollator(processor, model=model)(encode([row], processor, max_length=22))
    assert (stored["input_ids"].shape, int((stored["input_ids"] == IMAGE).sum())) == ((1, 22), 8)
    model(**stored)
    prompt = left_pad(processor, [row], model=model, truncation=True, max_input_length=19)["input_ids"][0].tolist()
    assert (len(prompt), prompt.count(IMAGE), prompt[-2:]) == (19, 8, [5, 4])
    with pytest.raises(PadkitError, match=r"Row 0 cannot be cut to 9 tokens, since its images alone"):
        UnifiedCollator(processor, max_length=9, truncation=True)([row])


def test_pixels_beyond_the_allowance_are_made_again(monkeypatch):
    (model, processor), rows = tiny_vlm("llava_next"), image_rows("llava_next")
    expected = generate(model, processor, rows, max_new_tokens=3, logprobs=True)
    monkeypatch.setattr(vision, "_BYTES_KEPT", 0)
    assert generate(model, processor, rows, max_new_tokens=3, logprobs=True) == expected
