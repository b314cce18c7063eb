"""The published models whose blocks need switches: for each package, its classes by their paths inside it.

A block that keeps chunks of its own, as an MSA block does for its outer product, is not listed: it stays eager, and the
listed blocks inside it are compiled. Triangle updates, attentions and transitions are listed beside the pair blocks
around them, and take over wherever those stay eager.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fusepass.backend.blocks.switches import Switches
from fusepass.kernels.mlp.spec import WIDEST


def _layer_norm(self: Any, x: Tensor) -> Tensor:
    """A LayerNorm in the input's dtype, also under autocast."""
    weight, bias = (None if tensor is None else tensor.to(x.dtype) for tensor in (self.weight, self.bias))
    with torch.autocast(x.device.type, enabled=False):
        return torch.nn.functional.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


def _contraction(self: Any, a: Tensor, b: Tensor) -> Tensor:
    """The triangle update's product, without a loop over rows."""
    return torch.einsum("bikd,bjkd->bijd" if self.flow == "outgoing" else "bkid,bkjd->bijd", a, b).contiguous()


def _windowed_attention(self: Any, q_x: Tensor, kv_x: Tensor, z: Tensor, *window: int, **flags: Any) -> Tensor:
    """Each window of atoms attends to the atoms around it. `z` is [..., windows, queries, keys, channels].

    The model cuts its mask from a square one with `unfold`, which ties a graph to one number of windows.
    """
    (windows, queries, keys), atoms = z.shape[-4:-1], q_x.shape[-2]
    q, k, v = self.attention._prep_qkv(q_x=q_x, kv_x=kv_x, apply_scale=True)  # [..., heads, atoms, width]
    first = torch.arange(windows, device=z.device)[:, None] * queries
    rows = (first + torch.arange(queries, device=z.device)).clamp(max=atoms - 1)
    around = first + torch.arange(keys, device=z.device) - (keys - queries) // 2
    columns = around.clamp(0, atoms - 1)
    bias = self.linear_nobias_z(self.layernorm_z(z)).movedim(-1, -4).float()
    bias = bias.masked_fill((columns != around)[:, None], -1e10)
    q, k, v = q[..., rows, :].float(), k[..., columns, :].float(), v[..., columns, :]
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=1.0).movedim(-4, -2)
    atom = torch.arange(atoms, device=z.device)  # a slice would need a second graph for atoms that fill their windows
    return self.attention._wrap_up(result[..., atom // queries, atom % queries, :, :], q_x)


def _transition(self: Any, hidden_states: Tensor) -> Tensor:
    """The transition with its residual, without a loop over rows."""
    return hidden_states + self.mlp(self.norm(hidden_states))


def _is_narrow(transition: nn.Module) -> bool:
    """Whether mlp takes its width. A wider one has no kernel that would make its chunks needless."""
    return all(min(weight.shape) <= WIDEST for weight in transition.parameters() if weight.ndim == 2)


_TRIMUL, _ATTENTION, _PAIR = {"trimul": 1}, {"attention": 1}, {"trimul": 2, "attention": 2}
_MLP = {"mlp": 1}
_AS_IT_IS = Switches()

# The three modules that OpenFold's descendants share. They differ in how their own kernels are turned off.
_UPDATE = Switches(needs=_TRIMUL, in_place_flag="inplace_safe", writes=("z",), residual_flag="_add_with_inplace")
_TRIANGLE_ATTENTION = Switches(needs=_ATTENTION, in_place_flag="inplace_safe")
_PAIR_BLOCK = Switches(needs=_PAIR, inference_needs=_MLP, in_place_flag="inplace_safe", writes=("z",))
_UNCHUNKED = {"chunk_size": None}
_TRANSITION = Switches(_UNCHUNKED, needs=_MLP, applies=_is_narrow)

_BOLTZ = {"use_kernels": False}
_BOLTZ_PAIR = Switches(
    _BOLTZ | {"chunk_size_tri_attn": None},
    needs=_PAIR,
    newer_arguments={"use_cuequiv_mul": False, "use_cuequiv_attn": False},
)
_PROTENIX_UPDATE, _PROTENIX_ATTENTION = {"triangle_multiplicative": "torch"}, {"triangle_attention": "torch"}
_OPENFOLD_UPDATE = {"use_cuequivariance_multiplicative_update": False}
_OPENFOLD_ATTENTION = {"use_deepspeed_evo_attention": False, "use_cuequivariance_attention": False}
_OPENFOLD3_UPDATE = {"use_cueq_triangle_kernels": False, "use_triton_triangle_kernels": False}
_OPENFOLD3_ATTENTION = _OPENFOLD3_UPDATE | {"use_deepspeed_evo_attention": False, "use_lma": False}
_OPENFOLD3_PAIR = _OPENFOLD3_ATTENTION | _UNCHUNKED | {"_attn_chunk_size": None}

KNOWN: dict[str, dict[str, Switches]] = {
    "boltz.model": {
        "layers.pairformer.PairformerLayer": _BOLTZ_PAIR,
        "layers.pairformer.PairformerNoSeqLayer": _BOLTZ_PAIR,
        "layers.triangular_mult.TriangleMultiplicationOutgoing": Switches(needs=_TRIMUL, newer_arguments=_BOLTZ),
        "layers.triangular_mult.TriangleMultiplicationIncoming": Switches(needs=_TRIMUL, newer_arguments=_BOLTZ),
        "layers.triangular_attention.attention.TriangleAttention": Switches(_BOLTZ | _UNCHUNKED, needs=_ATTENTION),
        "layers.transition.Transition": _TRANSITION,
        "modules.transformersv2.DiffusionTransformerLayer": _AS_IT_IS,
        "modules.trunk.PairformerLayer": _BOLTZ_PAIR,  # these two are Boltz-1's
        "modules.transformers.DiffusionTransformerLayer": _AS_IT_IS,
    },
    "protenix.model": {
        "modules.pairformer.PairformerBlock": Switches(
            _PROTENIX_UPDATE | _PROTENIX_ATTENTION | _UNCHUNKED, needs=_PAIR, in_place_flag="inplace_safe"
        ),
        "triangular.triangular.TriangleMultiplicativeUpdate": replace(_UPDATE, arguments=_PROTENIX_UPDATE),
        "triangular.triangular.TriangleAttention": replace(
            _TRIANGLE_ATTENTION, arguments=_PROTENIX_ATTENTION | _UNCHUNKED
        ),
        "modules.primitives.Transition": replace(_TRANSITION, arguments={}),
        "modules.transformer.DiffusionTransformerBlock": Switches(
            _UNCHUNKED, needs=_ATTENTION, in_place_flag="inplace_safe"
        ),
        "modules.transformer.AttentionPairBias": Switches(
            attributes={"local_multihead_attention": _windowed_attention}, is_block=False
        ),
        "layer_norm.layer_norm.FusedLayerNorm": Switches(attributes={"forward": _layer_norm}, is_block=False),
    },
    "openfold.model": {
        "evoformer.PairStack": replace(
            _PAIR_BLOCK,
            arguments=_UNCHUNKED | {"_attn_chunk_size": None, "use_lma": False},
            newer_arguments=_OPENFOLD_UPDATE | _OPENFOLD_ATTENTION,
        ),
        "triangular_multiplicative_update.TriangleMultiplicativeUpdate": replace(
            _UPDATE, newer_arguments=_OPENFOLD_UPDATE
        ),
        "triangular_multiplicative_update.FusedTriangleMultiplicativeUpdate": replace(
            _UPDATE, newer_arguments=_OPENFOLD_UPDATE
        ),
        "triangular_attention.TriangleAttention": replace(
            _TRIANGLE_ATTENTION,
            arguments=_UNCHUNKED | {"use_lma": False, "use_memory_efficient_kernel": False},
            newer_arguments=_OPENFOLD_ATTENTION,
        ),
        "pair_transition.PairTransition": _TRANSITION,
        "evoformer.MSATransition": _TRANSITION,
    },
    "openfold3.core.model": {
        "latent.base_blocks.PairBlock": replace(_PAIR_BLOCK, arguments=_OPENFOLD3_PAIR),
        "latent.pairformer.PairFormerBlock": replace(_PAIR_BLOCK, arguments=_OPENFOLD3_PAIR, writes=("s", "z")),
        "layers.triangular_multiplicative_update.TriangleMultiplicativeUpdate": replace(
            _UPDATE, arguments=_OPENFOLD3_UPDATE
        ),
        "layers.triangular_multiplicative_update.FusedTriangleMultiplicativeUpdate": replace(
            _UPDATE, arguments=_OPENFOLD3_UPDATE
        ),
        "layers.triangular_attention.TriangleAttention": replace(
            _TRIANGLE_ATTENTION, arguments=_OPENFOLD3_ATTENTION | _UNCHUNKED
        ),
        "layers.transition.Transition": replace(_TRANSITION, arguments=_UNCHUNKED | {"ckpt_chunk_size": None}),
        "layers.diffusion_transformer.DiffusionTransformerBlock": Switches(_OPENFOLD3_ATTENTION, needs=_ATTENTION),
    },
    "transformers.models.esm.modeling_esmfold": {
        "EsmFoldTriangularSelfAttentionBlock": Switches(_UNCHUNKED, needs=_PAIR),
    },
    "transformers.models.esmfold2.modeling_esmfold2": {
        "EsmFold2TriangleMultiplicativeUpdate": Switches(
            attributes={"_triangular_contract": _contraction}, needs=_TRIMUL
        ),
        "EsmFold2Transition": replace(_TRANSITION, arguments={}, attributes={"forward": _transition}),
        "EsmFold2DiffusionLayer": _AS_IT_IS,
        "EsmFold2AtomLayer": _AS_IT_IS,
    },
}
