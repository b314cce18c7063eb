"""AlphaFold 3's pair block and its parts in plain PyTorch, and the same on cuEquivariance if that is installed."""

import copy
import importlib
import importlib.util
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fusepass.tools.demo import Transition
from workloads import Workload

DIM, HEADS = 128, 4
PARTS = ("outgoing", "incoming", "starting", "ending", "transition")
_PEER = "cuequivariance_torch"


class _TriangleUpdate(nn.Module):
    """a and b come from one layer, as cuEquivariance wants them."""

    def __init__(self, direction: str) -> None:
        super().__init__()
        self.direction, self.hand_called = direction, False
        self.norm_in, self.norm_out = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.p_in, self.g_in, self.p_out, self.g_out = (nn.Linear(DIM, n * DIM, bias=False) for n in (2, 2, 1, 1))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        if self.hand_called:
            from cuequivariance_torch import triangle_multiplicative_update

            given = {name.replace(".", "_"): parameter for name, parameter in self.named_parameters()}
            return x + triangle_multiplicative_update(x, self.direction, mask, **given)
        z = self.norm_in(x)
        a, b = (mask.unsqueeze(-1) * torch.sigmoid(self.g_in(z)) * self.p_in(z)).split(DIM, -1)
        t = torch.einsum("...ikc,...jkc->...ijc" if self.direction == "outgoing" else "...kic,...kjc->...ijc", a, b)
        return x + torch.sigmoid(self.g_out(z)) * self.p_out(self.norm_out(t))


class _TriangleAttention(nn.Module):
    def __init__(self, node: str) -> None:
        super().__init__()
        self.axes, self.hand_called = (1, 2) if node == "ending" else (1, 1), False
        self.norm, self.to_bias = nn.LayerNorm(DIM), nn.Linear(DIM, HEADS, bias=False)
        self.layers = nn.ModuleList(nn.Linear(DIM, DIM, bias=False) for _ in range(5))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        *to_qkv, to_gate, to_out = self.layers
        z, keys = self.norm(x.transpose(*self.axes)), mask.transpose(*self.axes)[:, :, None, None, :]
        q, k, v = (layer(z).view(*z.shape[:-1], HEADS, -1).movedim(3, 2) for layer in to_qkv)
        bias, scale = self.to_bias(z).movedim(3, 1).unsqueeze(1), (DIM // HEADS) ** -0.5
        if self.hand_called:
            from cuequivariance_torch import triangle_attention

            heads = triangle_attention(q, k, v, bias.float(), keys.bool(), scale)
        else:
            heads = torch.softmax(q @ k.mT * scale + (keys - 1) * 1e9 + bias, -1) @ v
        update = to_out(torch.sigmoid(to_gate(z)) * heads.movedim(2, 3).reshape(z.shape))
        return x + update.transpose(*self.axes)


class _Block(nn.Module):
    def __init__(self, parts: Sequence[str]) -> None:
        super().__init__()
        kinds = dict(zip(PARTS, [_TriangleUpdate] * 2 + [_TriangleAttention] * 2, strict=False))
        self.triangles = nn.ModuleList(kinds[part](part) for part in parts if part in kinds)
        self.transition = Transition(DIM, 4 * DIM) if "transition" in parts else nn.Identity()

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for part in self.triangles:
            x = part(x, mask)
        return self.transition(x)


def pair_block(n: int, parts: Sequence[str] = PARTS) -> Workload:
    """These parts of one block in bf16, with no padding."""
    model = _Block(parts).bfloat16().eval()
    for parameter in model.parameters():  # initial zeros and ones would hide a wrong result
        nn.init.normal_(parameter, *((0, parameter.shape[1] ** -0.5) if parameter.ndim == 2 else (0.5, 0.25)))
    x, mask = torch.randn(1, n, n, DIM, dtype=torch.bfloat16), torch.ones(1, n, n, dtype=torch.bfloat16)
    peers = {}
    if importlib.util.find_spec(_PEER):
        importlib.import_module(_PEER)
        peer = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
        for part in peer.triangles:
            part.hand_called = True
        peers["cueq"] = torch.compile(peer, dynamic=False)
    per_pair = dict(zip(PARTS, [6 * DIM + n] * 2 + [5 * DIM + 2 * n] * 2 + [12 * DIM], strict=True))
    flops = 2 * n * n * DIM * sum(per_pair[part] for part in parts)
    return Workload(model, (x, mask), 2 * x.nbytes * len(parts), flops, peers)
