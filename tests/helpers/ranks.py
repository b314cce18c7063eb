"""What each rank of a distributed test runs: `python -m helpers.ranks RANK RANKS FOLDER` writes FOLDER/RANK.json."""

import copy
import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusepass
from helpers.blocks import Block, pair, plain, shaken
from helpers.sites import mlp
from helpers.support import DEVICE, OPTIONS, through_inductor

assert_close = partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)


def attention(q, k, v, bias=0):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def conv(x, weight, bias):
    return F.silu(F.conv1d(x, weight, bias, padding=1, groups=len(weight)))


def conv_on_shards(x, weight, bias):
    """torch has no rule for a convolution of DTensors that are sharded by channel."""
    if not isinstance(x, DTensor):
        return conv(x, weight, bias)
    return DTensor.from_local(conv(x.to_local(), weight.to_local(), bias.to_local()), x.device_mesh, x.placements)


class Layer(nn.Module):
    """Five patterns in a row."""

    def __init__(self):
        super().__init__()
        self.trimul, self.qkv, self.conv = Block(plain), nn.Linear(32, 96), nn.Conv1d(32, 32, 3, groups=32, padding=1)
        self.table = nn.Parameter(torch.empty(2, 32))

    def forward(self, x, mask):
        rows = self.trimul(x, mask).flatten(1, 2)
        rows = attention(*self.qkv(rows).chunk(3, -1))
        variance, mean = torch.var_mean(rows, (1, 2), keepdim=True)
        rows = F.silu(self.conv(rows.mT)).mT
        rows = torch.cat(
            [rows[:, :3] * (1 + self.table[0]) + self.table[1], rows[:, 3:] * (1 + self.table[1]) + self.table[0]], 1
        )
        return x + (rows * variance + mean).view_as(x)


class Stack(nn.Sequential):
    def forward(self, x, mask):
        for layer in self:
            x = layer(x, mask)
        return x


def data_parallel(wrap, mesh):
    """Each rank takes its own samples. The gradients are those of one process that takes all."""
    model, (x, mask) = shaken(Stack(Layer(), Layer())).to(DEVICE), pair(3, leading=(2 * mesh.size(),))
    alone = copy.deepcopy(model)
    alone(x, mask).square().mean().backward()
    fast = wrap(model)
    for _ in range(2):  # DDP builds its buckets again after the first step
        model.zero_grad()
        fast(*(tensor.chunk(mesh.size())[mesh.get_rank()].clone() for tensor in (x, mask))).square().mean().backward()
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        if theirs.grad is not None:
            assert_close(ours.grad.full_tensor() if hasattr(ours, "full_tensor") else ours.grad, theirs.grad)


def ddp(mesh):
    def wrap(model):
        return through_inductor(
            nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.02, find_unused_parameters=True)
        )

    pieces, hand_over = [], torch._TorchCompileInductorWrapper.__call__
    torch._TorchCompileInductorWrapper.__call__ = lambda *args: pieces.append(0) or hand_over(*args)
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES, first = 10_000, torch.distributed._DEFAULT_FIRST_BUCKET_BYTES
    try:
        data_parallel(wrap, mesh)
    finally:
        torch._TorchCompileInductorWrapper.__call__, torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = hand_over, first
    assert len(pieces) > 2, "the backward would not overlap with the all-reduces"


def verified_ddp(mesh):
    """A trial step leaves DDP able to train."""
    model = nn.parallel.DistributedDataParallel(Heads().to(DEVICE), static_graph=True)
    x = torch.randn(2, 8, 32, device=DEVICE)
    assert fusepass.verify(lambda: model(x).sum().backward())
    for _ in range(2):
        model(x).sum().backward()


def fsdp(mesh):
    def wrap(model):
        for layer in model:
            layer.compile(backend="fusepass", options=OPTIONS)
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    data_parallel(wrap, mesh)


def sharded(function, shapes, placements, mesh):
    """The result and every gradient are those of one process."""
    whole = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    parts = [
        distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_()
        for tensor, placement in zip(whole, placements, strict=True)
    ]
    results = through_inductor(function)(*parts).full_tensor(), function(*whole)
    seed = torch.randn_like(results[1])
    ours, theirs = (torch.autograd.grad(*run, seed) for run in zip(results, (parts, whole), strict=True))
    assert_close([results[0], *(gradient.full_tensor() for gradient in ours)], [results[1], *theirs])


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        heads = (layer(x).unflatten(-1, (-1, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(attention(*heads).transpose(1, 2).flatten(2))


def tensor_parallel(mesh):
    model, x = Heads().to(DEVICE), torch.randn(2, 8, 32, device=DEVICE, requires_grad=True)
    plan = {**{name: ColwiseParallel() for name in "qkv"}, "out": RowwiseParallel()}
    results = through_inductor(parallelize_module(copy.deepcopy(model), mesh, plan))(x), model(x)
    assert_close(*((result + 0, torch.autograd.grad(result.square().sum(), x)) for result in results))


QKV, CONV, ALL = [(2, 2, 8, 16)] * 3, [(4, 8, 12), (8, 1, 3), (8,)], Replicate()
MLP = [(6, 16), (32, 16), (16, 32)]
SCENARIOS = {
    "ddp": ddp,
    "verified ddp": verified_ddp,
    "fsdp": fsdp,
    "tensor parallel": tensor_parallel,
    "attention by batch": partial(sharded, attention, [*QKV, (2, 8, 8)], [Shard(0)] * 3 + [ALL]),
    "attention by head": partial(sharded, attention, [(1, 2, 8, 16)] * 3 + [(2, 8, 8)], [Shard(1)] * 3 + [Shard(0)]),
    "attention by head, in a batch": partial(sharded, attention, QKV, [Shard(1)] * 3),
    "attention by key": partial(sharded, attention, [(2, 8, 16)] * 3, [ALL, Shard(1), Shard(1)]),
    "attention by channel": partial(sharded, attention, [(2, 8, 16)] * 3, [Shard(2)] * 3),
    "attention of partial sums": partial(sharded, attention, [(2, 8, 16)] * 3, [ALL, ALL, Partial()]),
    "attention by uneven batch": partial(sharded, attention, [(3, 8, 16)] * 3, [Shard(0)] * 3),
    "mlp by token": partial(sharded, mlp, MLP, [Shard(0), ALL, ALL]),
    "mlp by hidden channel": partial(sharded, mlp, MLP, [ALL, Shard(0), Shard(1)]),
    "conv1d by batch": partial(sharded, conv, CONV, [Shard(0), ALL, ALL]),
    "conv1d by channel": partial(sharded, conv_on_shards, CONV, [Shard(1), Shard(0), Shard(0)]),
}


def main(rank, ranks, folder, *names):
    torch.backends.cudnn.allow_tf32 = False
    place = {"init_method": f"file://{folder}/store", "rank": int(rank), "world_size": int(ranks)}
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", timeout=timedelta(minutes=10), **place)
    mesh, outcomes = init_device_mesh(DEVICE, (int(ranks),)), {}
    for name in names or SCENARIOS:
        torch.manual_seed(0)
        torch.compiler.reset()
        error = None
        with fusepass.record() as report:
            try:
                SCENARIOS[name](mesh)
            except Exception:
                error = traceback.format_exc()
        fused, declined = [site.pattern for site in report.fused], [site.reason for site in report.declined]
        outcomes[name] = {"error": error, "fused": fused, "declined": declined}
    Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
