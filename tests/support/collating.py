"""Small tokenizers of each family that need no download, and the comparison of batches."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from hf_padkit.engine.strategies.flat import FLAT_ROW_ON_OWN_ATTENTION
from hf_padkit.engine.strategies.padded import padding_on
from hf_padkit.layout.record import as_tensors

PAD, UNK, CLS, SEP, MASK = range(5)
_CORPUS = ["the cat sat on the mat", "Answer: yes yes no", "the other one\n\nthen there", string.printable] * 5


def encoder_tokenizer(**options):
    """Like BERT's, with 100 tokens, each letter being one."""
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    tokens += [f"w{number}" for number in range(len(tokens), 100)]
    backend = Tokenizer(models.WordPiece({token: number for number, token in enumerate(tokens)}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    backend.decoder = decoders.WordPiece()
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **special | options)


def decoder_tokenizer(*, sentencepiece=False, frame="$A", **options):
    """Like GPT-2's or Llama 2's, with no pad token. `frame` says which of <s> and </s> it puts around a text."""
    backend = Tokenizer(models.BPE())
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), list(string.printable)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    special = ["<|user|>", "<s>", "</s>", "<|assistant|>", "<|end|>", "<|eom|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 40, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_CORPUS, trainer)
    backend.post_processor = processors.TemplateProcessing(single=frame, special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", **options)


def state_of(tokenizer):
    return tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.padding_side, len(tokenizer)


def assert_same_batch(ours, theirs):
    assert set(ours) == set(theirs)
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def as_lists(batch):
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in batch.items()}


def assembled(collation, examples, kind):
    batch, layout, _ = collation.lay_out(
        collation.joined(examples), FLAT_ROW_ON_OWN_ATTENTION if kind == "flat" else padding_on(kind)
    )
    return as_tensors(batch), layout
