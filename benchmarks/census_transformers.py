"""The census's transformers models: tiny configs with random weights, on padded arrays of unequal samples."""

import math
from functools import partial

import torch
import transformers
from census_reference import Layout, LeftOut, Subject, convolution_layout, leaves, patch_layout
from torch import nn

# Source and target are padded to one width, so that a mask cannot be told by its length.
TEXT, DECODER_TEXT, SOUND, FRAMES = (9, 4, 13, 6), (5, 13, 3, 8), (150, 70, 230, 110), (18, 8, 26, 12)
WIDTH, PICTURE, MELS, VOCABULARY, PAD, END = 32, 40, 10, 60, 1, 2

# By kind: the auto class, and the model types. One that ends in `:left` is padded on the left.
KINDS = {
    "encoder": (
        "AutoModelForSequenceClassification",
        """albert bert convbert deberta deberta-v2 distilbert electra ernie esm fnet layoutlm megatron-bert mobilebert
        modernbert mpnet nystromformer rembert roberta roformer squeezebert xlm xlm-roberta xlnet
        longformer big_bird funnel canine""",
    ),
    "bare encoder": ("AutoModel", "camembert data2vec-text"),
    "decoder": (
        "AutoModelForCausalLM",
        """bloom codegen cohere falcon gemma gemma2 gemma3_text gpt2 gpt_bigcode gpt_neo gpt_neox gptj granite llama
        mistral mpt olmo2 opt phi phi3 qwen2 qwen3 stablelm starcoder2 xglm
        mixtral qwen2_moe qwen3_moe olmoe granitemoe gpt_oss deepseek_v3
        mamba mamba2 falcon_mamba jamba rwkv recurrent_gemma lfm2
        gpt2:left llama:left bloom:left opt:left mixtral:left mamba:left""",
    ),
    "encoder-decoder": (
        "AutoModelForSeq2SeqLM",
        "t5 mt5 umt5 longt5 switch_transformers bart mbart marian pegasus blenderbot m2m_100 led",
    ),
    "waveform": (
        "AutoModelForAudioClassification",
        "wav2vec2 hubert wavlm data2vec-audio unispeech-sat wav2vec2-conformer",
    ),
    "speech to text": ("AutoModelForSpeechSeq2Seq", "whisper"),
    "spectrogram": ("AutoModelForAudioClassification", "audio-spectrogram-transformer"),
    "two towers": ("AutoModel", "clip siglip blip chinese_clip altclip"),
    "picture": (
        "AutoModelForImageClassification",
        "vit deit beit dinov2 dinov2_with_registers ijepa swin swinv2 convnext resnet segformer poolformer",
    ),
    "detector": ("AutoModelForObjectDetection", "detr conditional_detr"),
}

# A config gets the value for each of these attributes that it has.
SIZES = {
    "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim lru_width": WIDTH,
    "projection_size pooler_hidden_size word_embed_proj_dim": WIDTH,
    "attention_hidden_size output_hidden_size true_hidden_size": WIDTH,
    "intermediate_size d_ff d_inner n_inner ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim": 48,
    "moe_intermediate_size shared_expert_intermediate_size": 48,
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers": 2,
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads": 2,
    "num_key_value_heads num_experts_per_tok": 2,
    "head_dim d_kv d_head": 16,
    "num_experts num_local_experts n_routed_experts": 4,
    "projection_dim project_dim classifier_proj_size input_embedding_size output_embedding_size": 20,
    "max_position_embeddings n_positions max_target_positions max_seq_len": 64,
    "sliding_window window_size rotary_dim num_conv_pos_embeddings num_conv_pos_embedding_groups": 4,
    "vocab_size decoder_vocab_size": VOCABULARY,
    "image_size": PICTURE,
    "patch_size": 8,
    "num_mel_bins": MELS,
    "num_queries": 7,
    "pad_token_id pad_index": PAD,
    "bos_token_id decoder_start_token_id cls_token_id": 0,
    "eos_token_id sep_token_id": END,
    "use_cache": False,
}
SIZE_OF = {name: value for names, value in SIZES.items() for name in names.split()}

_STRIDES = {"conv_dim": (20, 20), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
_STAGES = {"hidden_sizes": [12, 16, 24, WIDTH], "depths": [1, 1, 1, 1]}
_WINDOWS = {"patch_size": 4, "window_size": 5, "depths": [2, 2], "num_heads": [2, 2]}
_BACKBONE = {"backbone_config": {"model_type": "resnet", "hidden_sizes": [12, 20], "depths": [1, 1]}}
OVERRIDES = {
    **dict.fromkeys(KINDS["waveform"][1].split(), _STRIDES),
    **dict.fromkeys(("resnet", "poolformer"), _STAGES),
    **dict.fromkeys(("swin", "swinv2"), _WINDOWS),
    **dict.fromkeys(("detr", "conditional_detr"), _BACKBONE),
    "audio-spectrogram-transformer": {
        "max_length": PICTURE,
        "num_mel_bins": PICTURE,
        "frequency_stride": 8,
        "time_stride": 8,
    },
    "big_bird": {"block_size": 2, "num_random_blocks": 1},
    "canine": {"downsampling_rate": 2, "num_hash_buckets": 64, "local_transformer_stride": 4},
    "convnext": {**_STAGES, "patch_size": 2},
    "deepseek_v3": {
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "head_dim": 64,
    },
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "funnel": {"block_sizes": [1, 1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "led": {"attention_window": 4},
    "longformer": {"attention_window": 4},
    "longt5": {"local_radius": 3},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "segformer": {**_STAGES, "num_attention_heads": [1, 1, 2, 2], "sr_ratios": [4, 2, 1, 1]},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "whisper": {"max_source_positions": max(FRAMES) // 2, "suppress_tokens": None, "begin_suppress_tokens": None},
}
PAD_TO_A_WINDOW = ("longformer", "led", "big_bird")
LENGTHS = {"big_bird": (17, 15, 23, 20)}  # it attends in blocks, and pads to them, only above 14 tokens
CLASS_TOKEN_IN_DOUBT = ("xlnet", "xlm")  # XLNet's comes last, and XLM starts with a separator


def families():
    return {name: partial(build, kind, name) for kind, (_, names) in KINDS.items() for name in names.split()}


def shrunk(config):
    """The arguments that make a tiny config of this one's class."""
    fields = {name: value for name, value in vars(config).items() if name in type(config).__dataclass_fields__}
    tiny = {name: SIZE_OF[name] for name, value in fields.items() if name in SIZE_OF and isinstance(value, int | None)}
    parts = {name: shrunk(value) for name, value in fields.items() if isinstance(value, transformers.PreTrainedConfig)}
    return tiny | parts


@torch.no_grad()
def make_weights_matter(model):
    """Weights large enough for attention to be uneven, and for padding that leaks to show."""
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.requires_grad:
            parameter.normal_(0, parameter.shape[-1 if parameter.ndim == 3 else 1 :].numel() ** -0.5 * 0.7)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)


def texts(lengths, prefix=""):
    rows = [
        torch.cat([torch.tensor([0]), torch.randint(5, VOCABULARY, (n - 2,)), torch.tensor([END])]) for n in lengths
    ]
    return {f"{prefix}input_ids": rows, f"{prefix}attention_mask": [torch.ones_like(row) for row in rows]}


def columns_of(kind, lengths):
    """By input, each sample's tensor."""
    pictures = {"pixel_values": list(torch.randn(len(lengths), 3, PICTURE, PICTURE))}
    match kind:
        case "encoder-decoder":
            return texts(lengths) | texts(DECODER_TEXT, "decoder_")
        case "waveform":
            masks = [torch.ones(length, dtype=torch.long) for length in SOUND]
            return {"input_values": [torch.randn(length) for length in SOUND], "attention_mask": masks}
        case "speech to text":  # Whisper takes one length alone, so each sample keeps its padding
            masks = [(torch.arange(max(FRAMES)) < length).long() for length in FRAMES]
            features = [torch.randn(MELS, max(FRAMES)) * mask for mask in masks]
            return {"input_features": features, "attention_mask": masks} | texts(DECODER_TEXT, "decoder_")
        case "spectrogram":
            return {"input_values": list(torch.randn(len(lengths), PICTURE, PICTURE))}
        case "two towers":
            return texts(lengths) | pictures
        case "picture" | "detector":
            return pictures
    return texts(lengths)


def similarity(output, batch=None):
    """Of each picture with its own text."""
    return (output.image_embeds * output.text_embeds).sum(1)


def target_of(kind):
    """The target as hookrun is told it, and its plain definition for a sample alone."""
    if kind == "two towers":
        return similarity, lambda output: similarity(output)[0]
    if kind in ("bare encoder", "detector"):
        return "sum", lambda output: sum(leaf.sum() for leaf in leaves(output).values())
    return "predicted", lambda output: (output.logits[0, -1] if output.logits.ndim == 3 else output.logits).max()


def build(kind, name):
    family, _, side = name.partition(":")
    if family not in transformers.CONFIG_MAPPING:
        raise LeftOut(f"transformers {transformers.__version__} does not have it")
    config_class = transformers.CONFIG_MAPPING[family]
    config = config_class(**shrunk(config_class()) | OVERRIDES.get(family, {}))
    model = getattr(transformers, KINDS[kind][0]).from_config(config).eval()
    make_weights_matter(model)

    lengths = LENGTHS.get(family, TEXT)
    columns = columns_of(kind, lengths)
    pad = partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side or "right")
    data = {key: pad(rows, padding_value=PAD if key.endswith("ids") else 0) for key, rows in columns.items()}
    alone = [{key: rows[i][None] for key, rows in columns.items()} for i in range(len(lengths))]
    real = lengths if family in PAD_TO_A_WINDOW else tuple(n // 2 for n in FRAMES) if family == "whisper" else None
    target, score = target_of(kind)
    own_padding = (real, FRAMES) if family == "whisper" else (real,) if real else ()
    return Subject(model, data, alone, score, partial(layout, model, kind, family, real), target, own_padding)


def layout(model, kind, family, real, name, module, shapes):
    """That of a convolution, of a block, or of a linear layer or a norm over one input's own tokens."""
    shape = shapes[0]
    is_block = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.ModuleList) and any(module.children())
    if kind in ("picture", "spectrogram", "detector") or name.startswith("vision_model"):
        if not is_block or len(shape) != 3 or shape[0] != 1:
            return convolution_layout(name, module, shape)
        if kind == "detector" and "decoder" in name:  # learned queries
            return Layout((0,), sequence=None)
        found, side = patch_layout(shape[1], class_token=True), math.isqrt(shape[1])
        if kind == "spectrogram":  # which the model turns on its side
            found = found._replace(order=tuple(torch.arange(side**2).view(side, side).T.flatten().tolist()))
        return found if side > 1 else None

    if any(len(each) != 3 for each in shapes):
        return None
    if kind == "waveform" and isinstance(module, nn.Conv1d) and "feature_extractor" in name:
        return Layout((1,), sequence=True)
    batch_axis = 0 if shape[0] == 1 else 1
    sizes = tuple(each[1 - batch_axis] for each in shapes)
    if shape[batch_axis] != 1 or len({each[2] for each in shapes}) > 1:
        return None
    over_tokens = isinstance(module, nn.Linear | nn.LayerNorm | nn.Embedding) and sizes in (TEXT, DECODER_TEXT)
    if not (over_tokens or (is_block and shape[2] == WIDTH)):
        return None
    if kind in ("decoder", "waveform", "speech to text") or sizes == DECODER_TEXT:
        class_token = False
    else:
        class_token = True if kind in ("encoder", "bare encoder") and family not in CLASS_TOKEN_IN_DOUBT else None
    return Layout((0,), 0, class_token, True, batch_axis, None if sizes == DECODER_TEXT else real)
