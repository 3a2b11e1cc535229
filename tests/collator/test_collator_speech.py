import json

import numpy as np
import pytest
import soundfile
import torch
import transformers

from hf_padkit import PadkitError, UnifiedCollator
from tests.support.collating import assert_same_batch
from tests.support.training import arguments, gradient_of, relative_error, steps_of

CLIPS = [np.random.default_rng(size).standard_normal(size).astype(np.float32) / 10 for size in (4000, 1600)]
TEXTS = ["AB BA", "A"]
ROWS = [
    {"audio": {"array": clip, "sampling_rate": 16000}, "text": text} for clip, text in zip(CLIPS, TEXTS, strict=True)
]


@pytest.fixture
def processor(tmp_path):
    (tmp_path / "vocab.json").write_text(
        json.dumps({"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4, "A": 5, "B": 6})
    )
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    return transformers.Wav2Vec2Processor(extractor, transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json"))


def wav2vec2(norm):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(
        vocab_size=7, conv_dim=[8] * 7, feat_extract_norm=norm, do_stable_layer_norm=norm == "layer", **sizes
    )
    return transformers.Wav2Vec2ForCTC(config).eval()


def test_ctc_equals_the_tutorials_collator(processor):
    rows = [
        {
            "input_values": processor(clip, sampling_rate=16000).input_values[0],
            "labels": processor.tokenizer(text).input_ids,
        }
        for clip, text in zip(CLIPS, TEXTS, strict=True)
    ]
    expected = processor.feature_extractor.pad(
        [{"input_values": row["input_values"]} for row in rows], return_tensors="pt"
    )
    expected["attention_mask"] = expected["attention_mask"].long()
    expected["labels"] = torch.tensor([[5, 6, 4, 6, 5], [5, -100, -100, -100, -100]])
    assert_same_batch(UnifiedCollator(processor)(rows), expected)
    assert_same_batch(UnifiedCollator(processor)(ROWS), expected)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_raw_clips_in_the_stock_trainer(processor, tmp_path, reduction):
    model, rows = wav2vec2("layer"), [*ROWS, ROWS[0]]
    model.config.ctc_loss_reduction = reduction
    model.train = lambda mode=True: model  # no dropout and no masking
    gradient = steps_of(transformers.Trainer(model, arguments(tmp_path), UnifiedCollator(processor), rows))
    singles = [
        processor(row["audio"]["array"], text=row["text"], sampling_rate=16000, return_tensors="pt") for row in rows
    ]
    getattr(torch.stack([model(**single).loss for single in singles]), reduction)().backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-3


def test_ctc_loss_is_the_sum_of_the_clips_alone(processor):
    model = wav2vec2("layer")
    alone = sum(
        model(**processor(clip, text=text, sampling_rate=16000, return_tensors="pt")).loss
        for clip, text in zip(CLIPS, TEXTS, strict=True)
    )
    torch.testing.assert_close(model(**UnifiedCollator(processor, model=model)(ROWS)).loss, alone)


def test_a_model_that_normalises_over_time_takes_equal_lengths_only(processor):
    with pytest.raises(PadkitError, match="equal length"):
        UnifiedCollator(processor, model=wav2vec2("group"))(ROWS)
    collator = UnifiedCollator(transformers.Wav2Vec2FeatureExtractor())
    with pytest.raises(PadkitError, match="hears the padding"):
        collator([{"audio": clip, "label": 1} for clip in CLIPS])
    assert set(collator([{"audio": CLIPS[0], "label": 1}] * 2)) == {"input_values", "labels"}


def test_audio_files_are_read(processor, tmp_path):
    soundfile.write(tmp_path / "clip.wav", CLIPS[0], 16000, subtype="FLOAT")
    collator = UnifiedCollator(processor)
    assert_same_batch(collator([{"audio": str(tmp_path / "clip.wav"), "text": TEXTS[0]}]), collator(ROWS[:1]))


def test_a_file_at_another_rate_gets_advice_for_files(processor, tmp_path):
    soundfile.write(tmp_path / "clip.wav", CLIPS[0], 48000)
    with pytest.raises(PadkitError, match=r"48000 Hz.*ffmpeg -i in.wav -ar 16000"):
        UnifiedCollator(processor)([{"audio": str(tmp_path / "clip.wav"), "text": TEXTS[0]}])


def test_frames_are_padded_like_tokens():
    extractor = transformers.SeamlessM4TFeatureExtractor()
    rows = [{"input_features": extractor(clip, sampling_rate=16000).input_features[0]} for clip in CLIPS]
    expected = extractor.pad(rows, return_tensors="pt")
    assert_same_batch(
        UnifiedCollator(extractor)(rows), {**expected, "attention_mask": expected["attention_mask"].long()}
    )


def test_whisper_always_gets_its_3000_frames():
    extractor = transformers.WhisperFeatureExtractor()
    # Silence at the end, so that no window of the transform straddles the edge of a clip.
    clips = [np.pad(clip, (0, 800)) for clip in CLIPS]
    expected = extractor(clips, sampling_rate=16000, return_tensors="pt").input_features
    short = [dict(extractor(clip, sampling_rate=16000, padding="longest", return_tensors="np")) for clip in clips]
    for rows in ([{"audio": clip} for clip in clips], short):
        torch.testing.assert_close(dict(UnifiedCollator(extractor)(rows)), {"input_features": expected})


def test_whisper_cuts_a_long_clip_only_when_asked():
    extractor, rows = transformers.WhisperFeatureExtractor(), [{"audio": np.zeros(31 * 16000)}]
    with pytest.raises(PadkitError, match=r"Row 0.*3100 frames"):
        UnifiedCollator(extractor)(rows)
    assert UnifiedCollator(extractor, truncation=True)(rows)["input_features"].shape == (1, 80, 3000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"audio": {"array": CLIPS[0], "sampling_rate": 8000}}, "Row 1: `audio` is sampled at 8000 Hz"),
        ({"audio": np.zeros((2, 100))}, "Row 1: `audio` has the shape"),
        ({"audio": None}, "Row 1: `audio` is None"),
        ({"audio": "missing.flac"}, "Row 1: `audio` names a file"),
        ({"text": "lower case"}, "Row 1: most letters of `text`"),
    ],
)
def test_bad_clips_are_named(processor, change, message):
    with pytest.raises(PadkitError, match=message):
        UnifiedCollator(processor)([ROWS[0], ROWS[1] | change])


@pytest.mark.pretrained
def test_whispers_start_token_is_not_doubled():
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    labels = [processor.tokenizer(text).input_ids for text in TEXTS]
    assert labels[0][0] == model.config.decoder_start_token_id
    for collator in (UnifiedCollator(processor), UnifiedCollator(processor, model=model)):
        batch = collator(ROWS)
        assert [row[row != -100].tolist() for row in batch["labels"]] == [row[1:] for row in labels]
        assert batch["input_features"].shape == (2, 80, 3000)
