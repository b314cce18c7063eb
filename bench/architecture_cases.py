"""Small models of transformers, diffusers, timm and Protenix, with random weights and generic inputs.

They share a head size and a length wherever their configs allow it, so that few kernels are built.
"""

import importlib
import importlib.util
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# The libraries read these on import. Protenix's default norm is a CUDA extension that it would build.
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", LAYERNORM_TYPE="torch")
os.environ.update(TRANSFORMERS_VERBOSITY="error", DIFFUSERS_VERBOSITY="error")

BATCH, LENGTH, PADDING = 2, 72, 19
HEADS, HEAD, VOCABULARY = 4, 32, 512
WIDTH = HEADS * HEAD
_MOST_ELEMENTS = 40_000_000  # of parameters and buffers

_HEAD_COUNTS = """num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads
    decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads encoder_num_attention_heads
    decoder_num_attention_heads"""
_SHARED_HEAD_COUNTS = {"num_key_value_heads", "num_kv_heads"}
_LAYER_COUNTS = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers
    num_encoder_layers depth layers""".split()  # noqa: SIM905
_FIELDS = {
    WIDTH: """hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim
        projection_dim projection_size out_hidden_size cross_attention_hidden_size pooler_hidden_size lru_width
        encoder_hidden_size decoder_hidden_size output_hidden_size input_embedding_size output_embedding_size""",
    2 * WIDTH: """intermediate_size ffn_dim d_ff n_inner d_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff
        hidden_dim mlp_dim dense_intermediate_size intermediate_size_mlp shared_intermediate_size""",
    HEADS: f"""{_HEAD_COUNTS} linear_num_key_heads linear_num_value_heads index_n_heads
        num_experts num_local_experts n_routed_experts moe_num_experts""",
    HEAD: """head_dim d_kv d_head kv_channels attention_head_dim global_head_dim qk_head_dim v_head_dim q_lora_rank
        kv_lora_rank linear_key_head_dim linear_value_head_dim moe_intermediate_size shared_expert_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size hidden_size_per_layer_input sliding_window
        sliding_window_size attention_window attention_chunk_size local_attention chunk_size mamba_chunk_size""",
    HEAD // 2: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size",
    VOCABULARY: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input
        entity_vocab_size text_vocab_size""",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
_SIZES = {field: size for size, fields in _FIELDS.items() for field in fields.split()}
# Some default configs leave these at None, and their models cannot be built so.
_NEEDED = {"head_dim", "num_key_value_heads", "vocab_size", "n_routed_experts", "num_experts_per_tok"}

_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
_TWO_STAGES = {"image_size": 56, "depths": [2, 1], "num_heads": [3, 6]}
# What shrinking by the fields' names gets wrong, by the `model_type` of a config or sub-config.
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": HEAD, "num_hidden_layers": 2, "attn_layer_indices": [1]},
    "falcon_h1": {"mamba_n_heads": 8, "mamba_d_head": HEAD, "mamba_d_ssm": 2 * WIDTH},
    "esm": {"pad_token_id": 1, "mask_token_id": 2, "position_embedding_type": "rotary"},
    "glm4v_text": _SECTIONS,
    "glm_image_text": _SECTIONS,
    "glm_ocr_text": _SECTIONS,
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "qwen2_5_vl_text": _SECTIONS,
    "qwen2_vl_text": _SECTIONS,
    "swin": _TWO_STAGES,
    "swinv2": _TWO_STAGES,
    "whisper": {"max_source_positions": LENGTH},
}

Inputs = dict[str, Any]


@dataclass
class Case:
    """A model in float32 on the CPU, and keyword arguments on which it runs."""

    model: nn.Module
    inputs: Inputs


def kept_positions() -> Tensor:
    """The padded batch's mask. Its first row is padded on the right, and its second on the left."""
    kept = torch.ones(BATCH, LENGTH, dtype=torch.bool)
    kept[0, -PADDING:] = kept[1, :PADDING] = False
    return kept


def _built(construct: Callable[[], nn.Module]) -> nn.Module:
    """The model, unless it is too large. Its weights are drawn anew, since small or zero ones would hide attention."""
    with torch.device("meta"):
        outline = construct()
    if (elements := sum(t.numel() for t in (*outline.parameters(), *outline.buffers()))) > _MOST_ELEMENTS:
        raise MemoryError(f"it still has {elements // 10**6} million weights")
    model = construct().float().eval()
    for parameter in model.parameters():
        if not (parameter.is_floating_point() and parameter.numel()):
            continue
        if parameter.ndim > 1:
            parameter.data.normal_(std=parameter[0].numel() ** -0.5)
        elif not parameter.abs().max() > 1e-3:
            parameter.data.normal_(std=0.1)
    return model


def _layer_sizes(fields: dict[str, Any], layers: int) -> dict[str, Any]:
    """Layer counts, and the lists with an entry for each layer. A model with two kinds of layer keeps one of each."""
    counts = {name: fields[name] for name in _LAYER_COUNTS if type(fields.get(name)) is int and fields[name] > 0}
    lists = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list | tuple) and len(value) in counts.values() and not name.startswith("conv_")
    }
    others = [i for value in lists.values() for i, kind in enumerate(value) if kind != value[0]]
    picked = [0, others[0]] if others else list(range(layers))
    shortened = {name: type(value)(value[min(i, len(value) - 1)] for i in picked) for name, value in lists.items()}
    return dict.fromkeys(counts, len(picked)) | shortened


def _shrink(config: Any, layers: int) -> None:
    """Makes a config and its sub-configs small, in place. A model in stages keeps its widths."""
    fields = dict(vars(config))
    if in_stages := isinstance(fields.get("depths"), list | tuple):
        changes = {"depths": type(fields["depths"])(min(depth, 2) for depth in fields["depths"])}
    else:
        changes = _layer_sizes(fields, layers)
    for name, value in fields.items():
        if hasattr(value, "sub_configs"):
            _shrink(value, layers)
        elif value is None and name in _NEEDED:
            changes[name] = _SIZES.get(name, HEADS)
        elif type(value) is not int or in_stages:
            continue
        elif name in _SHARED_HEAD_COUNTS:
            changes[name] = HEADS if value == getattr(config, "num_attention_heads", value) else min(value, 2)
        elif name in _SIZES and value > 0:
            changes[name] = _SIZES[name]
        elif name.endswith(("token_id", "token_index", "pad_index")) and value >= VOCABULARY:
            changes[name] = VOCABULARY - 1 - value % 128
        elif name == "max_position_embeddings" and 0 < value < LENGTH:
            changes[name] = LENGTH
        elif name == "image_size" and type(fields.get("patch_size")) is int:
            changes[name] = min(value, 8 * fields["patch_size"])
    if fields.get("head_dim") and fields["head_dim"] == fields.get("qk_rope_head_dim"):
        changes["head_dim"] = changes["qk_rope_head_dim"]
    if "use_cache" in fields:
        changes["use_cache"] = False
    for name, value in (changes | OVERRIDES.get(config.model_type, {})).items():
        setattr(config, name, value)
    config._experts_implementation = "batched_mm"  # the grouped product has no float64


def _generic_inputs(model: nn.Module) -> Iterator[Inputs]:
    """Inputs that the model may take, going by its signature."""
    accepted, config = inspect.signature(model.forward).parameters, model.config
    vision, mask = getattr(config, "vision_config", None) or config, kept_positions().long()
    size = getattr(vision, "image_size", None) or 64
    image = (getattr(vision, "num_channels", 3), *(size if isinstance(size, list | tuple) else (size, size)))
    frames = getattr(vision, "num_frames", 2)
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
    tokens = torch.randint(8, 24 if getattr(config, "vocab_size", VOCABULARY) < 256 else 256, (BATCH, LENGTH))
    text = {"input_ids": tokens, "attention_mask": mask}
    decoder = {"decoder_input_ids": tokens.flip(1), "decoder_attention_mask": mask}
    candidates: list[tuple[Inputs, str | None, tuple[int, ...]]] = [
        (text, None, ()),
        (text, "pixel_values", image),
        ({}, "pixel_values", image),
        ({}, "pixel_values", (frames, *image)),
        ({}, "input_features", (bins, 2 * LENGTH)),
        ({"attention_mask": mask}, "input_features", (LENGTH, bins)),
        ({"attention_mask": mask.sort(descending=True).values.repeat_interleave(320, 1)}, "input_values", (25600,)),
    ]
    for inputs, name, shape in candidates:
        if (name or "input_ids") in accepted and ("input_ids" in accepted or inputs is not text):
            drawn = {name: torch.randn(BATCH, *shape)} if name else {}
            yield {key: value for key, value in (inputs | decoder | drawn).items() if key in accepted}


def _transformers_classes() -> dict[str, str]:
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    names = {**auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **auto.MODEL_MAPPING_NAMES}
    return {kind: name if isinstance(name, str) else name[0] for kind, name in names.items()}


def _transformers(name: str, attention: str | None, layers: int) -> Case:
    transformers = importlib.import_module("transformers")
    model_class, config = getattr(transformers, _transformers_classes()[name]), transformers.CONFIG_MAPPING[name]()
    _shrink(config, layers)
    options = {"attn_implementation": attention} if attention else {}
    model, errors = _built(lambda: model_class._from_config(config, **options)), []
    for inputs in _generic_inputs(model):
        try:
            with torch.no_grad():  # on a GPU, an index out of range would end the process
                model(**inputs)
            return Case(model, inputs)
        except Exception as error:
            errors.append(error)
    raise errors[0] if errors else TypeError("it takes no generic input")


def _diffusers(name: str) -> Case:
    heads = {"num_attention_heads": HEADS, "attention_head_dim": HEAD, "num_layers": 1, "in_channels": 4}
    step, text = torch.tensor([3.0, 7.0]), torch.randn(BATCH, LENGTH, WIDTH)
    image, pooled = torch.randn(BATCH, 4, 16, 16), torch.randn(BATCH, WIDTH)
    common = {"hidden_states": image, "timestep": step, "encoder_hidden_states": text}
    masked = {"encoder_attention_mask": kept_positions().long()}
    joint = heads | {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
    config, inputs = {
        "UNet2DConditionModel": (
            {"block_out_channels": (WIDTH,), "layers_per_block": 1, "attention_head_dim": HEADS}
            | {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
            | {"cross_attention_dim": WIDTH},
            {"sample": image[..., :8, :8], "timestep": step, "encoder_hidden_states": text} | masked,
        ),
        "PixArtTransformer2DModel": (
            heads | {"sample_size": 16, "cross_attention_dim": WIDTH, "caption_channels": WIDTH},
            common | masked,
        ),
        "SD3Transformer2DModel": (
            joint | {"sample_size": 16, "caption_projection_dim": WIDTH},
            common | {"pooled_projections": pooled},
        ),
        "FluxTransformer2DModel": (
            joint | {"num_single_layers": 1, "axes_dims_rope": (8, 12, 12)},
            common
            | {"hidden_states": torch.randn(BATCH, 64, 4), "pooled_projections": pooled, "timestep": step / 1000}
            | {"img_ids": torch.randint(8, (64, 3)), "txt_ids": torch.zeros(LENGTH, 3)},
        ),
        "WanTransformer3DModel": (
            heads | {"text_dim": WIDTH, "ffn_dim": WIDTH},
            common | {"hidden_states": image[:, :, None]},
        ),
    }[name]
    return Case(_built(lambda: getattr(importlib.import_module("diffusers"), name)(**config)), inputs)


def _timm(name: str) -> Case:
    plain = {"img_size": 128, "depth": 1, "embed_dim": WIDTH, "num_heads": HEADS}
    stages = {"img_size": 56, "depths": (2, 1), "num_heads": (3, 6)}
    config = stages if "window" in name else plain
    model = _built(lambda: importlib.import_module("timm").create_model(name, **config))
    return Case(model, {"x": torch.randn(BATCH, 3, config["img_size"], config["img_size"])})


def _protenix(name: str) -> Case:
    attention = importlib.import_module("protenix.model.modules.transformer").AttentionPairBias
    model = _built(lambda: attention(n_heads=HEADS, c_a=WIDTH, c_s=WIDTH, c_z=16))
    inputs = {"a": torch.randn(BATCH, LENGTH, WIDTH), "s": torch.randn(BATCH, LENGTH, WIDTH)}
    if name == "pair_bias":
        return Case(model, inputs | {"z": torch.randn(BATCH, LENGTH, LENGTH, 16)})
    return Case(
        model, inputs | {"z": torch.randn(BATCH, -(-LENGTH // 32), 32, 128, 16), "n_queries": 32, "n_keys": 128}
    )


_OTHER_LIBRARIES: dict[str, tuple[Callable[[str], Case], str]] = {
    "diffusers": (
        _diffusers,
        """UNet2DConditionModel PixArtTransformer2DModel SD3Transformer2DModel FluxTransformer2DModel
        WanTransformer3DModel""",
    ),
    "timm": (
        _timm,
        "vit_base_patch16_224 beit_base_patch16_224 eva02_base_patch16_clip_224 swin_tiny_patch4_window7_224",
    ),
    "protenix": (_protenix, "pair_bias atom_windows"),
}


def names() -> list[str]:
    """The model types of transformers, and `library/model` for each other library that is installed."""
    importlib.import_module("transformers.modeling_utils")  # once, for all the workers that are forked
    others = (
        [f"{library}/{model}" for model in models.split()]
        for library, (_, models) in _OTHER_LIBRARIES.items()
        if importlib.util.find_spec(library)
    )
    return [*_transformers_classes(), *itertools.chain(*others)]


def build(name: str, attention: str | None, layers: int) -> Case:
    """`attention` and `layers` apply to the models of transformers."""
    torch.manual_seed(0)
    library, _, model = name.rpartition("/")
    return _OTHER_LIBRARIES[library][0](model) if library else _transformers(name, attention, layers)
