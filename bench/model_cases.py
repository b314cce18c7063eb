"""The whole models of the end-to-end benchmark: the libraries' own classes, in bf16, with random weights."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from workloads import Workload

BF16 = torch.bfloat16


@dataclass(frozen=True)
class Model:
    """A model's title in the docs, and what builds its workload in each mode."""

    title: str
    inference: Callable[[], Workload]
    training: Callable[[], Workload]
    takes_flex: bool = False  # transformers can run its attention on FlexAttention


class _Call(nn.Module):
    """Gives a model tensors for arguments and results. Dropout is off, so that results can be compared."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model.eval(), call

    def forward(self, *args: Tensor) -> Any:
        return self.call(self.model, *args)


def _workload(model: nn.Module, call: Callable[..., Any], args: tuple[Tensor, ...], train: bool) -> Workload:
    return Workload(_Call(model, call), args, 0, 0, trains_parameters=train)


def esmfold_block(n: int, train: bool = False) -> Workload:
    """One block of ESMFold's default trunk, for `n` residues."""
    from transformers.models.esm import configuration_esm, modeling_esmfold

    block = modeling_esmfold.EsmFoldTriangularSelfAttentionBlock(configuration_esm.TrunkConfig()).to(BF16)
    for parameter in block.parameters():  # its output layers start at zero, which would hide a wrong result
        if parameter.ndim == 2:
            nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)
    states = (torch.randn(shape, dtype=BF16, requires_grad=train) for shape in ((1, n, 1024), (1, n, n, 128)))
    return _workload(block, lambda block, *args: block(*args), (*states, torch.ones(1, n, dtype=BF16)), train)


def language_model(
    kind: str, batch: int, length: int, train: bool = False, pads: bool = True, **sizes: Any
) -> Workload:
    """Two layers of a Hugging Face model of this `kind`, as it loads by default. Padded rows are up to 3/4 padding."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, vocab_size=1000, num_hidden_layers=2, use_cache=False, **sizes)
    auto = transformers.AutoModelForTextEncoding if kind == "t5" else transformers.AutoModel
    model = auto.from_config(config, dtype=BF16)
    ids = torch.randint(4, 1000, (batch, length))
    if not pads:
        return _workload(model, lambda model, ids: model(ids)[0], (ids,), train)
    keep = (torch.arange(length) < torch.linspace(length, length // 4, batch)[:, None]).long()
    return _workload(model, lambda model, ids, keep: model(ids, keep)[0] * keep[..., None], (ids, keep), train)


def with_flex(workload: Workload) -> nn.Module:
    """A language model as `attn_implementation="flex_attention"` loads it, with the same parameters."""
    twin = copy.deepcopy(workload.model, {id(parameter): parameter for parameter in workload.model.parameters()})
    twin.model.set_attn_implementation("flex_attention")
    return twin


def video_block(rows: int, train: bool = False) -> Workload:
    """MiniMax H3's block at its published width. Text and audio have a sixteenth of the rows each, video the rest."""
    from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock

    block = MiniMaxH3TransformerBlock(5376, 56, 128, 14336, 2688, norm_eps=1e-5, qk_norm_eps=1e-5).to(BF16)
    x, time = torch.randn(1, rows, 5376, dtype=BF16, requires_grad=train), torch.randn(2, 2688)
    index, angles = torch.tensor([1, 5, *[3] * 14]).repeat_interleave(rows // 16), torch.randn(rows, 96)
    args = x, time, index, angles.cos(), angles.sin()
    return _workload(block, lambda block, x, time, index, *rotary: block(x, time, index, rotary), args, train)


_llama = partial(
    language_model, "llama", hidden_size=2048, intermediate_size=8192, num_attention_heads=32, num_key_value_heads=8
)
_t5 = partial(language_model, "t5", d_model=768, d_ff=3072, num_heads=12)
_SPECIAL_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
_modernbert = partial(language_model, "modernbert", 4, 4096, **_SPECIAL_TOKENS)  # a global layer and a windowed one
_lfm2 = partial(language_model, "lfm2", 2, 4096, pads=False, hidden_size=2048, layer_types=["conv"] * 2)
_mamba2 = partial(
    language_model, "mamba2", 2, 2048, pads=False, hidden_size=1024, num_heads=32, n_groups=1, chunk_size=64
)

MODELS = {
    "esmfold-block": Model("ESMFold block", partial(esmfold_block, 512), partial(esmfold_block, 384, True)),
    "llama": Model("Llama", partial(_llama, 4, 4096), partial(_llama, 4, 2048, True), takes_flex=True),
    "t5-encoder": Model("T5 encoder", partial(_t5, 8, 2048), partial(_t5, 4, 2048, True)),
    "modernbert": Model("ModernBERT", _modernbert, partial(_modernbert, True), takes_flex=True),
    "lfm2": Model("LFM2", _lfm2, partial(_lfm2, True)),
    "mamba2": Model("Mamba2", _mamba2, partial(_mamba2, True)),
    "video-block": Model("MiniMax H3 block", partial(video_block, 8192), partial(video_block, 8192, True)),
}
