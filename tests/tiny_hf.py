"""Tiny transformers models with random weights, saved as the Hub would hold them."""

from pathlib import Path

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog", "##s", "ran", "."]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_gpt2(folder: Path) -> Path:
    vocabulary = [*sorted(ByteLevel.alphabet()), "Ġc", "at", "Ġcat", "<|endoftext|>"]
    end = len(vocabulary) - 1
    tokenizer = transformers.GPT2Tokenizer(_numbered(vocabulary), [("Ġ", "c"), ("a", "t"), ("Ġc", "at")])
    config = transformers.GPT2Config(
        vocab_size=len(vocabulary), n_positions=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=end, eos_token_id=end
    )
    return _save(folder, transformers.GPT2LMHeadModel, config, tokenizer)


def save_chat(folder: Path) -> Path:
    """A Llama with grouped queries, whose tokenizer has a chat template."""
    vocabulary = [*sorted(ByteLevel.alphabet()), "Ġc", "at", "Ġcat", "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer(_numbered(vocabulary), [("Ġ", "c"), ("a", "t"), ("Ġc", "at")])
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content | trim }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    end = len(vocabulary) - 1
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        intermediate_size=32,
        num_key_value_heads=1,
        max_position_embeddings=64,
        initializer_range=0.3,
        bos_token_id=end,
        eos_token_id=end,
        **SIZES,
    )
    return _save(folder, transformers.LlamaForCausalLM, config, tokenizer)


def save_t5(folder: Path) -> Path:
    vocabulary = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *WORDS]
    config = transformers.T5Config(
        vocab_size=len(vocabulary), d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    tokenizer = transformers.BertTokenizer(_numbered(vocabulary), model_input_names=["input_ids", "attention_mask"])
    return _save(folder, transformers.T5ForConditionalGeneration, config, tokenizer)


def save_bert(folder: Path) -> Path:
    vocabulary = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", *WORDS]
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        intermediate_size=32,
        max_position_embeddings=16,
        pad_token_id=3,
        initializer_range=0.3,
        id2label={0: "sad", 1: "glad"},
        **SIZES,
    )
    tokenizer = transformers.BertTokenizer(_numbered(vocabulary))
    return _save(folder, transformers.BertForSequenceClassification, config, tokenizer)


def save_dinov2(folder: Path) -> Path:
    config = transformers.Dinov2Config(image_size=28, patch_size=14, **SIZES)
    processor = transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 28, "width": 28})
    return _save(folder, transformers.Dinov2Model, config, processor)


def save_vit(folder: Path) -> Path:
    config = transformers.ViTConfig(image_size=32, patch_size=16, intermediate_size=32, num_labels=3, **SIZES)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    return _save(folder, transformers.ViTForImageClassification, config, processor)


def _numbered(vocabulary: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(vocabulary)}


def _save(folder: Path, architecture, config, companion) -> Path:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        architecture(config).save_pretrained(folder)
    companion.save_pretrained(folder)
    return folder


def save_wav2vec2(folder):
    """With a group norm over time, which padding would change."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
    front = {"conv_dim": (6, 6), "conv_stride": (5, 4), "conv_kernel": (10, 4), "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=9, num_conv_pos_embeddings=4, **sizes, **front)
    return _saved(folder, transformers.Wav2Vec2ForCTC(config).eval(), transformers.Wav2Vec2FeatureExtractor())


def save_whisper(folder):
    """With a window of two seconds."""
    parts = {"layers": 1, "attention_heads": 2, "ffn_dim": 12}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in parts.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=11, num_mel_bins=20, d_model=8, max_source_positions=100, **sizes, **tokens
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        lang_to_id={"<|en|>": 4, "<|fr|>": 5}, task_to_id={"transcribe": 6}, no_timestamps_token_id=7, **tokens
    )
    return _saved(folder, model, transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=2))


def _saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return parts


def save_two_towers(folder, family="CLIP"):
    sizes = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
    vocabulary = _numbered(["[PAD]", "[UNK]", "[MASK]", *WORDS, "[CLS]", "[SEP]"])
    text = {"vocab_size": 15, "max_position_embeddings": 9, "pad_token_id": 0, "bos_token_id": 13, "eos_token_id": 14}
    kind = getattr(transformers, f"{family}Model")
    config = kind.config_class(text_config=sizes | text, vision_config=sizes | {"image_size": 32, "patch_size": 8})
    tokenizer = transformers.BertTokenizer(vocabulary, model_input_names=["input_ids", "attention_mask"])
    pictures = transformers.CLIPImageProcessor(size=32, crop_size=32)
    return _saved(folder, kind(config).eval(), getattr(transformers, f"{family}Processor")(pictures, tokenizer))
