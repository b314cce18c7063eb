"""`fusepass demo`: compiles plain PyTorch for each fusion, and prints what fused, the error and, on a GPU, times."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusepass._torch import pytree
from fusepass.backend import make_backend
from fusepass.hardware import has_triton, obstacle
from fusepass.report import record
from fusepass.tools.measure import allowed_error, matmul_precision, median_ms, relative_error


class TriangleMultiplication(nn.Module):
    """The outgoing pair update, without biases. AlphaFold gates after the output projection, GPU MODE's task before."""

    def __init__(self, dim: int, hidden: int, gate_last: bool) -> None:
        super().__init__()
        self.gate_last = gate_last
        self.norm, self.out_norm = nn.LayerNorm(dim), nn.LayerNorm(hidden)
        self.left, self.left_gate, self.right, self.right_gate = (nn.Linear(dim, hidden, bias=False) for _ in range(4))
        self.gate = nn.Linear(dim, dim if gate_last else hidden, bias=False)
        self.out = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        z, mask = self.norm(x), mask.unsqueeze(-1)
        a = self.left(z) * mask * self.left_gate(z).sigmoid()
        b = self.right(z) * mask * self.right_gate(z).sigmoid()
        t = self.out_norm(torch.einsum("...ikd,...jkd->...ijd", a, b))
        gate = self.gate(z).sigmoid()
        return self.out(t) * gate if self.gate_last else self.out(t * gate)


class Transition(nn.Module):
    """AlphaFold 3's SwiGLU transition, with its residual."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.norm, self.down = nn.LayerNorm(dim), nn.Linear(hidden, dim, bias=False)
        self.up, self.value = (nn.Linear(dim, hidden, bias=False) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        z = self.norm(x)
        return x + self.down(F.silu(self.up(z)) * self.value(z))


def triangle_attention(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor, pair_bias: Tensor) -> Tensor:
    return (q @ k.mT * q.shape[-1] ** -0.5 + key_mask + pair_bias).softmax(-1) @ v


class PaddedEncoder(nn.Module):
    """torch's own encoder layer, as it comes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(width, max(1, width // 64), 4 * width, batch_first=True).eval()

    def forward(self, x: Tensor, is_padding: Tensor) -> Tensor:
        return self.layer(x, src_key_padding_mask=is_padding)


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    _, length, channels = x.shape
    return F.silu(F.conv1d(x.mT, weight, bias, padding=3, groups=channels)[..., :length]).mT.contiguous()


def modulated_norm(x: Tensor, weight: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    x = F.rms_norm(x, weight.shape, weight, 1e-5)
    cuts = 0, len(x) // 8, len(x) // 4, len(x)  # text, audio and video
    for segment in range(3):
        x[cuts[segment] : cuts[segment + 1]].mul_(1 + scale[segment]).add_(shift[segment])
    return x


def std_and_mean(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.std(-1), x.mean(-1)


def _cases(device: str) -> Iterator[tuple[str, Callable[..., Any], Sequence[Tensor]]]:
    """A title, a model and its arguments for each case. On the CPU they are small enough for the interpreter."""
    small = device == "cpu"
    randn = partial(torch.randn, device=device, dtype=torch.bfloat16)

    n, dim = (20, 32) if small else (512, 128)
    model = TriangleMultiplication(dim, dim, gate_last=True).to(device)
    args = [torch.randn(1, n, n, dim, device=device), (randn(1, n, n) > 0).float()]
    yield f"AlphaFold's TriMul, fp32, N = {n}, C = {dim}", model, args

    transition = Transition(dim, 4 * dim).to(device, torch.bfloat16)
    yield f"AlphaFold 3's transition, bf16, N = {n}, C = {dim}", transition, [randn(1, n, n, dim)]

    batch = 3 if small else n
    key_mask = -1e9 * (randn(batch, 1, 1, n) > 1).bfloat16()
    args = [*(randn(batch, 4, n, 32) for _ in "qkv"), key_mask, randn(1, 4, n, n)]
    yield f"Triangle attention, bf16, N = {n}", triangle_attention, args

    batch, length, width = (2, 24, 32) if small else (8, 2048, 768)
    is_padding = (torch.arange(length) >= torch.linspace(length, length // 4, batch)[:, None]).to(device)
    encoder, args = PaddedEncoder(width).to(device, torch.bfloat16), [randn(batch, length, width), is_padding]
    yield f"nn.TransformerEncoderLayer on a padded batch, bf16, {length} tokens", encoder, args

    batch, length, channels = (1, 40, 32) if small else (4, 2048, 4096)
    args = [randn(batch, length, channels), randn(channels, 1, 4), randn(channels)]
    yield f"Mamba's conv1d, bf16, {length} tokens", causal_conv1d, args

    rows, width = (20, 32) if small else (37888, 5376)
    args = [randn(rows, width), randn(width), randn(3, width), randn(3, width)]
    yield f"RMSNorm and 3 modulated segments, bf16, {rows} rows", modulated_norm, args
    yield f"std and mean, bf16, {rows} rows", std_and_mean, [randn(rows, width) + 1]


def _show(title: str, model: Callable[..., Any], args: Sequence[Tensor]) -> bool:
    """Prints one case, and tells whether it fused and agreed with eager."""
    print(f"\n{title}", flush=True)
    torch.compiler.reset()
    on_gpu = args[0].is_cuda
    fast = torch.compile(model, backend=make_backend(interpret=not on_gpu, force=not on_gpu))
    with record() as report:
        errors = list(map(relative_error, pytree.tree_leaves(fast(*args)), pytree.tree_leaves(model(*args))))
    error = float(torch.tensor(errors).max())  # Python's max would pass over a NaN
    right = error <= allowed_error(args[0].dtype, "highest")
    print(f"{report}\nerror against eager: {error:.1e}{'' if right else ', which is too large'}", flush=True)
    if on_gpu and right:
        contenders = {"eager": model, "inductor": torch.compile(model), "fusepass": fast}
        print(", ".join(f"{name} {median_ms(partial(call, *args)):.3f} ms" for name, call in contenders.items()))
    return right and bool(report.fused)


def run() -> bool:
    """Runs the demo, and tells whether every case fused and agreed with eager."""
    if not has_triton():
        print("Triton is not installed, so fusepass leaves every graph to inductor. On Linux: pip install triton")
        return False
    no_gpu = obstacle(torch.device("cuda"), False) if torch.cuda.is_available() else "there is no GPU"
    if no_gpu:
        print(f"Running the same kernels, small and untimed, in Triton's interpreter: {no_gpu}.")
    else:
        print(f"Running on {torch.cuda.get_device_name()}.")
    torch.manual_seed(0)
    with torch.no_grad(), matmul_precision("highest"):
        results = [_show(*case) for case in _cases("cpu" if no_gpu else "cuda")]
    return all(results)
