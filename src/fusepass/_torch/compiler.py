"""Inductor and AOTAutograd: their settings, their caches' keys, the code that they generate and what they save."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from fusepass._torch.fake_tensor import storage_key

_CACHE_KEY_SETTING = "unsafe_marked_cacheable_functions"  # a dict in inductor's config that its caches' keys include
_LARGE_BYTES = 8 << 20


def inductor(mode: str | None, options: dict[str, Any]) -> Any:
    """The callable that `torch.compile(backend="inductor", mode=..., options=...)` would use."""
    return torch._TorchCompileInductorWrapper(mode, options or None, None)


def options_of_mode(mode: str | None) -> dict[str, Any]:
    """The options that one of torch.compile's modes stands for. An unknown mode raises, as it does there."""
    return dict(inductor(mode.lower() if isinstance(mode, str) else mode, {}).config) if mode else {}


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


def store_inputs_once(op: OpOverload) -> None:
    """Tells inductor that the op reads its inputs from memory, which it otherwise learns only as it first meets the op.

    Until then it stores an elementwise result once for each op that reads it, as it would attention's x.
    """
    from torch._inductor.lowering import add_needs_realized_inputs

    add_needs_realized_inputs(op)


def add_to_cache_key(compiler: Any, entry: str, key: str) -> None:
    """Adds an entry to the keys of inductor's and AOTAutograd's caches, for what this `inductor(...)` compiles."""
    from torch._inductor import config

    entries = compiler.config.get(_CACHE_KEY_SETTING, getattr(config, _CACHE_KEY_SETTING))
    compiler.config[_CACHE_KEY_SETTING] = {**entries, entry: key}


def prepare_for_gpu(values: Iterable[Any]) -> None:
    """If one of these is a tensor on a GPU, starts what inductor would later wait for: a hash, and its workers.

    It also moves Triton's cache to where inductor would at its first kernel. Ours would otherwise be built into one
    folder, and looked for in the other.
    """
    if gpus := [value.device.index for value in values if isinstance(value, torch.Tensor) and value.is_cuda]:
        from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

        os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(gpus[0]))
        _prefetch_cache_keys()
        worker_pool()


def worker_pool() -> Any:
    """Inductor's pool of worker processes, which this starts, or None if it is to compile in this process."""
    from torch._inductor.async_compile import AsyncCompile, get_compile_threads

    AsyncCompile.use_process_pool()  # which is False until they are ready
    return AsyncCompile.process_pool() if AsyncCompile._ready_future and get_compile_threads() > 1 else None


@functools.cache
def _prefetch_cache_keys() -> None:
    """Hashes Triton's binaries in another thread. Inductor's caches need that, and it takes half a second."""
    from torch.utils._triton import has_triton_package, triton_hash_with_backend

    def work() -> None:
        with suppress(Exception):  # inductor will meet the same error
            triton_hash_with_backend()

    if has_triton_package():  # which imports it in this thread
        threading.Thread(target=work, name="fusepass hash").start()


def fallback_random(options: dict[str, Any]) -> bool:
    """Whether inductor, given these options, must draw the same random numbers as eager."""
    from torch._inductor import config

    return bool(options.get("fallback_random", options.get("fallback-random", config.fallback_random)))


@contextmanager
def never_recomputed() -> Iterator[None]:
    """Has AOTAutograd save the results of the ops inside, at any memory budget. In a checkpoint, that decides."""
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
    """While inductor compiles inside, the results of our ops that a backward needs are not donated or recomputed.

    This patch keeps results right, and gains no time. A backward may overwrite a "donated" buffer, so a graph with one
    raises if a later call has `retain_graph=True`. A snapshot would be one, even in a graph that has none under
    inductor, such as a causal convolution of an input. And a snapshot that is computed anew, as all is at a memory
    budget of 0, would be of a tensor that may have changed.
    """
    from torch._functorch import config
    from torch._functorch._aot_autograd import graph_compile

    collect = graph_compile.collect_bw_donated_buffer_idxs

    def storages(nodes: Iterable[torch.fx.Node]) -> set[int]:
        values = tree_leaves([node.meta.get("val") for node in nodes])
        return {storage_key(value) for value in values if isinstance(value, torch.Tensor)}

    def is_ours(node: torch.fx.Node) -> bool:
        """Whether it is our op, or was marked by `never_recomputed` and not by a checkpoint's policy."""
        is_marked = node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE and "ac_graph_id" not in node.meta
        return is_marked or getattr(node.target, "namespace", "") == "fusepass"

    def collect_others(forward: Any, backward: Any, metadata: Any) -> list[int]:
        ours = storages(filter(is_ours, forward.graph.nodes))
        saved = forward.graph.output_node().args[0][metadata.tensors_saved_for_backwards_slice]
        first = metadata.num_symints_saved_for_bw
        return [at for at in collect(forward, backward, metadata) if not storages([saved[at - first]]) & ours]

    budget = {} if config.activation_memory_budget else {"activation_memory_budget": 1e-9}  # 0 ignores `MUST_SAVE`
    with mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", collect_others), config.patch(budget):
        yield


@contextmanager
def freeing_large_buffers() -> Iterator[None]:
    """While inductor compiles inside, its code frees a large buffer that the next kernel does not take over.

    It would keep one for later wherever its estimate of the peak leaves room, and that estimate is too high: a layer's
    K and V then live through its MLP. Small buffers are still kept, which spares the host their allocations.
    """
    from torch._inductor.codegen.wrapper import AllocateLine

    by_estimate = AllocateLine.should_reuse_buffer

    def should_reuse(line: Any, freed: Any, size: int) -> bool:
        is_next = freed.scheduler_node_index + 1 == line.scheduler_node_index
        return (is_next or size < _LARGE_BYTES) and by_estimate(line, freed, size)

    with mock.patch.object(AllocateLine, "should_reuse_buffer", should_reuse):
        yield


def pin_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Fixes a tensor's strides in a traced graph. Inductor is otherwise free to store it in another order."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(tensor, tensor.stride())
