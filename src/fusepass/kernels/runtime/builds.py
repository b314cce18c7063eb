"""Builds kernels with Triton, at their first launch or ahead of it.

While inductor compiles a graph, our kernels for it are built in other threads. Most of a build is Triton's passes and
ptxas, which do not hold the interpreter's lock.
"""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from fusepass.kernels.runtime.launcher import Descriptor, as_compiled, replaced
from fusepass.kernels.runtime.machine_code import WITHOUT_DESCRIPTORS, is_at_risk
from fusepass.source import source_hash

_started: set[str] = set()  # all builds ahead so far
_running: dict[Future[None], Any] = {}  # those that have not ended, with their kernels


def build(kernel: Any, args: Sequence[Any], options: Any) -> Any:
    """The compiled kernel for these arguments, on the current GPU. Triton caches it, in memory and on disk."""
    if _running:
        wait([future for future, other in list(_running.items()) if other is kernel])
    return _build(kernel, args, options)


def build_ahead(kernel: Any, args: Sequence[Any], options: Any) -> None:
    """Starts `build` in another thread. Meta tensors stand for the tensors.

    If that fails, the launch builds the kernel itself, and raises the error.
    """
    from triton.runtime import driver

    device = torch.cuda.current_device()
    outline = replaced(as_compiled(args), torch.Tensor, lambda tensor: (tensor.dtype, tensor.data_ptr() & 15))
    if (identity := f"{kernel.__name__} {device} {outline} {options}") in _started:
        return
    _started.add(identity)

    def work() -> None:
        with torch.cuda.device(device):
            compiled = _build(kernel, replaced(args, Descriptor, Descriptor.for_triton), options)
            # This only compiles its C launcher: loading the kernel could disturb the capture of a CUDA graph.
            driver.active.launcher_cls(compiled.src, compiled.metadata)

    future = _threads().submit(work)
    _running[future] = kernel
    future.add_done_callback(_running.pop)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(8, os.cpu_count() or 1), "fusepass build")


def _build(kernel: Any, args: Sequence[Any], options: Any) -> Any:
    prepare(kernel)
    compile = functools.partial(kernel.run, *as_compiled(args), grid=(1,), warmup=True)
    compiled = compile(**options)
    return compile(**options | WITHOUT_DESCRIPTORS) if is_at_risk(compiled) else compiled


def prepare(kernel: Any) -> None:
    """Gives a kernel its key in Triton's caches, and has a Gluon kernel's PTX edited.

    Triton's own key depends on which other kernels it has hashed before, so a second process would often build again.
    """
    kernel.hash = f"{kernel.__name__} {source_hash('kernels')}"
    if kernel.is_gluon():
        from fusepass.kernels.runtime.triton_compat import drop_operand_copies

        drop_operand_copies(kernel)
