"""Sites on DTensors. The shadow records each rank's own ops, so patterns match the local shards and know nothing more.

No pattern sees through a collective, and a match is thus exactly what eager computes on this rank. What is left to
get right is the gradients: a replicated operand of a sharded result gets a partial sum from each rank.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fusepass._torch import distributed, dynamo_graph, pytree, symbolic
from fusepass.graph.refusal import require
from fusepass.graph.trace.ir import Op, Value

_NEARBY = 48  # ops; more than a site has


def is_distributed(node: fx.Node) -> bool:
    """Whether a node gives a DTensor."""
    leaves = pytree.tree_leaves(dynamo_graph.example_value(node))
    return any(isinstance(leaf, distributed.dtensor_type()) for leaf in leaves)


def is_boundary(node: fx.Node) -> bool:
    """Whether it makes, unwraps or redistributes a DTensor. Its backward may communicate even if it does not."""
    if not distributed.dtensor_type() or not isinstance(dynamo_graph.example_value(node), torch.Tensor):
        return False
    is_item = node.target is operator.getitem
    if is_item and isinstance(dynamo_graph.example_value(node.all_input_nodes[0]), tuple | list):
        return False  # it only picks a piece, and there may be thousands to look through
    return "redistribute" in str(node.target) or is_distributed(node) != any(map(is_distributed, node.all_input_nodes))


def collective_before(anchor: Op) -> str:
    """Words to add to a refusal if a collective comes shortly before the anchor. No pattern can tell that itself."""
    if not is_distributed(anchor.node):
        return ""
    ops = [anchor]
    for op in itertools.islice(ops, _NEARBY):  # the list grows
        if op.communicates:
            return f"; DTensor moves data between ranks at {op.source}, and no site reaches across that"
        ops += (value.op for value in op.inputs if value.op not in ops)
    return ""


def _dtensor_of(value: Value) -> Any:
    """The DTensor of which it is the shard, or None."""
    is_shard = value.handles and is_distributed(value.handles[0])
    return dynamo_graph.example_value(value.handles[0]) if is_shard else None


def _sharded_dims(tensor: Any) -> tuple[int | None, ...]:
    """For each axis of a DTensor's mesh, the dimension that is sharded along it; None where it is replicated."""
    return tuple(placement.dim if placement.is_shard() else None for placement in tensor.placements)


def check_placements(roots: Sequence[Value], leaves: Sequence[Value], writes: bool) -> None:
    """Declines a site on DTensors unless each rank can compute its shard of the results from its own shards."""
    results = [tensor for tensor in map(_dtensor_of, roots) if tensor is not None]
    operands = [tensor for tensor in map(_dtensor_of, leaves) if tensor is not None]
    if not results and not operands:
        return
    from torch.distributed.tensor import Replicate, Shard

    require(not writes, "it writes into a DTensor")
    plain = [leaf for leaf in leaves if _dtensor_of(leaf) is None]
    together = len(results) == len(roots) and operands and not any(leaf.requires_grad for leaf in plain)
    require(together, "it mixes DTensors and plain tensors")
    mesh = results[0].device_mesh
    for tensor in (*results, *operands):
        require(tensor.device_mesh == mesh, "its DTensors are on different meshes")
        for placement in tensor.placements:
            require(type(placement) in (Shard, Replicate), f"a DTensor has the placement {placement!r}")
        sizes = list(distributed.local_shard(tensor).shape)
        for axis, dim in enumerate(_sharded_dims(tensor)):
            if dim is not None:
                sizes[dim] *= mesh.size(axis)
        # Ranks with shards of different sizes could decide differently, and then wait for different collectives.
        even = all(symbolic.hint(ours) == symbolic.hint(whole) for ours, whole in zip(sizes, tensor.shape, strict=True))
        require(even, "a DTensor is sharded unevenly")
        pairs = zip(_sharded_dims(tensor), _sharded_dims(results[0]), strict=True)
        require(all(own is None or result is not None for own, result in pairs), "it gathers a sharded DTensor")


def unwrapped(node: fx.Node, value: Value, root: Value) -> fx.Node:
    """The node that gives a replacement this rank's shard of `node`, which holds `value`. It is added if need be."""
    if (whole := _dtensor_of(value)) is None:
        return node
    pairs = zip(_sharded_dims(whole), _sharded_dims(_dtensor_of(root)), strict=True)
    summed = [own is None and result is not None for own, result in pairs]
    local = node.graph.call_function(to_shard, (node, summed))
    dynamo_graph.set_example_value(local, distributed.local_shard(whole))
    return local


def wrapped(node: fx.Node, root: Value, operands: Sequence[fx.Node]) -> fx.Node:
    """The node that makes a replacement's result the DTensor whose shard `root` is. It is added if need be."""
    if (whole := _dtensor_of(root)) is None:
        return node
    result = node.graph.call_function(from_shard, (node, next(filter(is_distributed, operands)), _sharded_dims(whole)))
    dynamo_graph.set_example_value(result, whole)
    return result


def to_shard(tensor: Any, summed: Sequence[bool]) -> torch.Tensor:
    """Unwraps a DTensor in the rewritten graph. Its gradient is a partial sum on the mesh axes that are `summed`."""
    from torch.distributed.tensor import Partial

    pairs = zip(tensor.placements, summed, strict=True)
    return tensor.to_local(grad_placements=[Partial() if is_summed else own for own, is_summed in pairs])


def from_shard(shard: torch.Tensor, like: Any, dims: Sequence[int | None]) -> torch.Tensor:
    """Wraps a shard in the rewritten graph. A graph cannot hold a mesh or a placement, hence `like` and `dims`."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return DTensor.from_local(shard, like.device_mesh, placements, run_check=False)
