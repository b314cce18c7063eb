"""Builds kernels with Triton, at their first launch or ahead of it.

While inductor compiles a graph, its worker processes build our kernels for it into Triton's cache on disk. Threads
would not do: Triton's front end is Python, and takes the interpreter's lock from the compilation.
"""

import functools
import io
import os
import pickle
import pkgutil
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from fusepass._torch import compiler
from fusepass.kernels.runtime.launcher import Descriptor, as_compiled, replaced
from fusepass.kernels.runtime.machine_code import WITHOUT_DESCRIPTORS, is_at_risk
from fusepass.source import source_hash

_ahead: dict[Hashable, Future[None]] = {}  # by `_identity`


@dataclass(frozen=True)
class Pointer:
    """Stands for a tensor in a build, with all that Triton reads of one."""

    dtype: torch.dtype
    is_aligned: bool

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else self.dtype.itemsize


def build(kernel: Any, args: Sequence[Any], options: Any) -> Any:
    """The compiled kernel for these arguments, on the current GPU. Triton caches it, in memory and on disk."""
    if not all(map(Future.done, list(_ahead.values()))) and (started := _ahead.get(_identity(kernel, args, options))):
        wait([started])
    return _build(kernel, args, options)


def build_ahead(kernel: Any, args: Sequence[Any], options: Any) -> None:
    """Starts `build` in the background, unless that has been done. `Pointer`s stand for the tensors.

    A thread waits for a worker, and then loads its result, or else builds the kernel itself. If that fails too, the
    launch raises the error.
    """
    from triton.compiler import make_backend
    from triton.runtime import driver

    if (identity := _identity(kernel, args, options)) in _ahead:
        return
    device, workers = torch.cuda.current_device(), compiler.worker_pool()

    def work() -> None:
        with torch.cuda.device(device):
            if workers:
                with suppress(Exception):
                    target = driver.active.get_current_target()
                    job = _pickled(kernel, args, options), target, make_backend(target).hash(), dict(os.environ)
                    workers.submit(_build_in_worker, *job).result()
            compiled = _build(kernel, args, options)
            # This only compiles its C launcher: loading the kernel could disturb the capture of a CUDA graph.
            driver.active.launcher_cls(compiled.src, compiled.metadata)

    _ahead[identity] = _threads().submit(work)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(16, os.cpu_count() or 1), "fusepass build")


def _for_triton(args: Sequence[Any]) -> list[Any]:
    return replaced(as_compiled(args), Descriptor, Descriptor.for_triton)


def _identity(kernel: Any, args: Sequence[Any], options: Any) -> Hashable:
    """What launches have in common if they share a build."""
    device = torch.cuda.current_device()
    *_, bind = kernel.device_caches[device]
    return kernel.fn, device, repr(bind(*_for_triton(args), **options)[1:])


def _build(kernel: Any, args: Sequence[Any], options: Any) -> Any:
    prepare(kernel)
    compile = functools.partial(kernel.run, *_for_triton(args), grid=(1,), warmup=True)
    compiled = compile(**options)
    return compile(**options | WITHOUT_DESCRIPTORS) if is_at_risk(compiled) else compiled


def _pickled(*values: Any) -> bytes:
    """A pickle in which Triton's functions stand by name."""
    from triton import JITFunction

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, JITFunction):
                return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__qualname__}",)
            return NotImplemented

    Pickler(file := io.BytesIO()).dump(values)
    return file.getvalue()


def _build_in_worker(launch: bytes, target: Any, toolchain: str, environment: dict[str, str]) -> None:
    """Builds a kernel as its caller would, without touching a GPU.

    Inductor's workers have been given torch's own ptxas, and Triton remembers its version for the cache's keys.
    """
    from triton.compiler import make_backend
    from triton.runtime import driver

    offline = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: target, get_current_stream=id
    )
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(type(make_backend(target)), "hash", lambda _: toolchain),
        mock.patch.object(driver, "_active", offline),
    ):
        _build(*pickle.loads(launch))


def prepare(kernel: Any) -> None:
    """Gives a kernel its key in Triton's caches, and has a Gluon kernel's PTX edited.

    Triton's own key depends on which other kernels it has hashed before, so a second process would often build again.
    """
    kernel.hash = f"{kernel.__name__} {source_hash('kernels')}"
    if kernel.is_gluon():
        from fusepass.kernels.runtime.triton_compat import drop_operand_copies

        drop_operand_copies(kernel)
