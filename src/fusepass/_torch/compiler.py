"""Inductor and AOTAutograd: their settings, their caches' keys, the code that they generate and what they save."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from fusepass._torch.fake_tensor import storage_key

_KEYED = "unsafe_marked_cacheable_functions"  # an entry of inductor's config that is part of its caches' keys


def inductor(mode: str | None, options: dict[str, Any]) -> Any:
    """The callable that `torch.compile(backend="inductor", mode=..., options=...)` would use."""
    return torch._TorchCompileInductorWrapper(mode, options or None, None)


def call_directly_from_inductor(op: OpOverload, attribute: str) -> None:
    """The Python code that inductor generates will call this attribute of the op in its place."""
    from torch._inductor.codegen import custom_extern_kernel_codegen as custom
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine
    from torch._inductor.virtualized import V

    name = f"torch.ops.{op}"

    def generate(node: Any, write: Callable[[Any], None]) -> None:
        node.python_kernel_name = f"{name}.{attribute}"
        write(ExternKernelAllocLine(V.graph.wrapper_code, node))

    custom.CUSTOM_EXTERN_KERNEL_CODEGEN[name] = custom.CustomCodegen(python=generate)


def add_to_cache_key(compiler: Any, entry: str, key: str) -> None:
    """Of inductor's cache and of AOTAutograd's."""
    from torch._inductor import config

    compiler.config[_KEYED] = {**compiler.config.get(_KEYED, getattr(config, _KEYED)), entry: key}


def fallback_random(options: dict[str, Any]) -> bool:
    from torch._inductor import config

    return bool(options.get("fallback_random", options.get("fallback-random", config.fallback_random)))


@contextmanager
def never_recomputed() -> Iterator[None]:
    """Has AOTAutograd save the results of the ops inside, at any memory budget. In a checkpoint, that decides."""
    from torch.utils.checkpoint import CheckpointPolicy

    meta = torch.fx.traceback.get_current_meta()
    if not torch.fx.traceback.has_preserved_node_meta() or "recompute" in meta:
        yield
        return
    meta["recompute"] = CheckpointPolicy.MUST_SAVE
    try:
        yield
    finally:
        del meta["recompute"]


@contextmanager
def keeping_what_our_ops_save() -> Iterator[None]:
    """Around inductor. Its backward neither overwrites those tensors nor, at a memory budget of 0, computes them anew.

    Any "donated" buffer makes a later `retain_graph=True` raise, even in a graph that would otherwise have none.
    """
    from torch._functorch import config
    from torch._functorch._aot_autograd import graph_compile

    collect = graph_compile.collect_bw_donated_buffer_idxs

    def storages(nodes: Iterable[torch.fx.Node]) -> set[int]:
        values = tree_leaves([node.meta.get("val") for node in nodes])
        return {storage_key(value) for value in values if isinstance(value, torch.Tensor)}

    def collect_others(forward: Any, backward: Any, metadata: Any) -> list[int]:
        ours = storages(node for node in forward.graph.nodes if getattr(node.target, "namespace", "") == "fusepass")
        saved = forward.graph.output_node().args[0][metadata.tensors_saved_for_backwards_slice]
        first = metadata.num_symints_saved_for_bw
        return [at for at in collect(forward, backward, metadata) if not storages([saved[at - first]]) & ours]

    budget = {} if config.activation_memory_budget else {"activation_memory_budget": 1e-9}  # 0 ignores `MUST_SAVE`
    with mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", collect_others), config.patch(budget):
        yield


def pin_strides(tensor: torch.Tensor) -> torch.Tensor:
    """In a traced graph. Inductor is otherwise free to store it in another order."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(tensor, tensor.stride())
