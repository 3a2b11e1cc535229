"""Tiny vision-language models with their processors, chats with images, and each chat as the processor reads it."""

import numpy as np
import torch
import transformers as hf
from PIL import Image

from tests.support.training import numeral_tokenizer
from tests.support.zoo import redrawn, token_rows

MARKS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
IMAGE, OPENS, CLOSES = 100, 101, 102
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 128, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "eos_token_id": 2}
TOWER = SIZES | {"image_size": 16, "patch_size": 4}
SQUARE, GRIDS = {"height": 16, "width": 16}, [[16, 32], [32, 16], [32, 32]]
CROPPING = {"size": {"shortest_edge": 16}, "crop_size": SQUARE}
CLIP_TOKENS = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}


def template(image):
    return (
        "{% for m in messages %}{{ '4 ' if m.role == 'assistant' else '3 ' }}{% for part in m.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}} "
        "{% endfor %}{{ '<eos> ' if m.role == 'assistant' else '5 ' }}{% endfor %}{{ '4 ' if add_generation_prompt }}"
    )


class QwenProcessor(hf.ProcessorMixin):
    """Qwen's own needs torchvision, for video."""

    image_token, image_token_id = "<image>", IMAGE

    def __init__(self, image_processor, tokenizer, chat_template):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def __call__(self, images=None, text=None, return_tensors=None, **_):
        pixels = self.image_processor(images, return_tensors="pt") if images else {}
        counts = iter((pixels["image_grid_thw"].prod(1) // 4).tolist() if images else ())
        rows = [one.split("<image>") for one in ([text] if isinstance(text, str) else text)]
        texts = [first + "".join("<image>" * next(counts) + rest for rest in others) for first, *others in rows]
        ids = self.tokenizer(texts, padding=True, return_tensors="pt")
        return hf.BatchFeature({**ids, "mm_token_type_ids": (ids["input_ids"] == IMAGE).long(), **pixels})


def llava(tokenizer, **more):
    config = {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": TOWER | {"model_type": "clip_vision_model"},
    }
    kind, images = hf.LlavaProcessor, hf.CLIPImageProcessorPil(**CROPPING)
    if "image_grid_pinpoints" in more:
        kind, images = hf.LlavaNextProcessor, hf.LlavaNextImageProcessorPil(**CROPPING, **more)
    return config | more, kind(images, tokenizer, chat_template=template("<image>"), **CLIP_TOKENS)


def idefics(tokenizer):
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    config = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER, "pad_token_id": 0}
    return config, hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template("<image>"))


def qwen(tokenizer, text=None, **tower):
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    vision = {"depth": 2, "hidden_size": 32, "num_heads": 4, "patch_size": 4} | tower
    config = {"text_config": TEXT | {"rope_parameters": rotary} | (text or {}), "vision_config": vision}
    config |= {"video_token_id": 110, "vision_start_token_id": OPENS, "vision_end_token_id": CLOSES}
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 800})
    return config, QwenProcessor(images, tokenizer, template("<boi><image><eoi>"))


def gemma3(tokenizer):
    text = TEXT | {
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 8,
    }
    config = {"text_config": text, "vision_config": TOWER, "mm_tokens_per_image": 4}
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessorPil(size=SQUARE), tokenizer, template("<boi>"), 4)
    return config | {"boi_token_index": OPENS, "eoi_token_index": CLOSES}, processor


def paligemma(tokenizer):
    config = {"text_config": TEXT | {"model_type": "gemma"}, "vision_config": TOWER, "projection_dim": 32}
    images = hf.SiglipImageProcessorPil(size=SQUARE)
    images.image_seq_length = 16
    return config, hf.PaliGemmaProcessor(images, tokenizer)


def mllama(tokenizer):
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_global_layers": 1}
    vision |= {"attention_heads": 4, "image_size": 16, "patch_size": 4, "intermediate_layers_indices": [0]}
    config = {
        "text_config": TEXT | {"cross_attention_layers": [1]},
        "vision_config": vision | {"vision_output_dim": 64},
    }
    return config, hf.MllamaProcessor(hf.MllamaImageProcessorPil(size=SQUARE), tokenizer, template("<image>"))


QWEN3_TOWER = {"out_hidden_size": 32, "intermediate_size": 64, "num_position_embeddings": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
FAMILIES = {
    "llava": llava,
    "vipllava": lambda tokenizer: llava(tokenizer, vision_feature_layers=[-1, -2]),
    "llava_next": lambda tokenizer: llava(tokenizer, image_grid_pinpoints=GRIDS),
    "idefics3": idefics,
    "smolvlm": idefics,
    "qwen2_vl": lambda tokenizer: qwen(tokenizer, embed_dim=32),
    "qwen2_5_vl": lambda tokenizer: qwen(
        tokenizer, out_hidden_size=32, intermediate_size=64, window_size=16, fullatt_block_indexes=[1]
    ),
    "qwen3_vl": lambda tokenizer: qwen(tokenizer, **QWEN3_TOWER, deepstack_visual_indexes=[0]),
    "qwen3_vl_moe": lambda tokenizer: qwen(tokenizer, EXPERTS, **QWEN3_TOWER, deepstack_visual_indexes=[0]),
    "qwen3_5": lambda tokenizer: qwen(tokenizer, LINEAR, **QWEN3_TOWER),
    "gemma3": gemma3,
    "paligemma": paligemma,
    "mllama": mllama,
}
KINDS = ["llava", "llava_next", "smolvlm", "qwen2_vl", "qwen3_vl", "gemma3", "paligemma", "mllama"]


def tiny_vlm(family):
    tokenizer = numeral_tokenizer(extra_special_tokens=MARKS, model_input_names=["input_ids", "attention_mask"])
    tokenizer.add_special_tokens({"bos_token": "<bos>"} if family in ("paligemma", "mllama") else {})
    assert tokenizer.convert_tokens_to_ids(list(MARKS.values())) == [IMAGE, OPENS, CLOSES]
    settings, processor = FAMILIES[family](tokenizer)
    config = hf.AutoConfig.for_model(family, **settings)
    config.image_token_id = IMAGE
    torch.manual_seed(0)
    model = redrawn(hf.AutoModelForImageTextToText.from_config(config).float().eval())
    model.generation_config.update(
        eos_token_id=[2, *range(20, 100, 7)], pad_token_id=0, suppress_tokens=list(range(100, 128))
    )
    return model, processor


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def image_rows(family, counts=(1, 0, 2, 1, 1, 0)):
    """With so many images each. Rows 0 and 3 differ in nothing but their pixels."""
    sizes, rows = [(24, 16), (16, 40), (32, 32)], []
    for number, count in enumerate(counts):
        count = count or int(family == "paligemma")  # whose processor takes no row without one
        like = number % 3 if number < 4 else number
        images = [picture(*sizes[(like + at) % 3], seed=10 * number + at) for at in range(count)]
        question, answer = (" ".join(map(str, ids)) for ids in token_rows([2 + 3 * like, 5 - like % 4], seed=like))
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
        chat = [
            {"role": "user", "content": parts},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        plain = {"prompt": question, "completion": f" {answer}", "images": images}
        rows.append(plain if family == "paligemma" else {"messages": chat})
    return rows


def alone(processor, row, *, as_prompt=False):
    """A batch of one from the processor itself. The labels are the answer's numerals and the end token."""
    if "messages" in row:
        chat, answer = row["messages"], row["messages"][-1]["content"][0]["text"]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": as_prompt}
        inputs = dict(processor.apply_chat_template(chat[:-1] if as_prompt else chat, **options))
    else:
        answer = row["completion"]
        inputs = dict(
            processor([row["images"]], [row["prompt"]], suffix=None if as_prompt else answer, return_tensors="pt")
        )
    inputs["labels"] = inputs["input_ids"].clone()
    inputs["labels"][:, : -len(answer.split()) - 1] = -100
    return {name: value for name, value in inputs.items() if name != "labels" or not as_prompt}


def loss_of_the_rows(model, processor, rows):
    singles = [alone(processor, row) for row in rows]
    counts = [int((one["labels"] != -100).sum()) for one in singles]
    return sum(model(**one).loss * count for one, count in zip(singles, counts, strict=True)) / sum(counts)
