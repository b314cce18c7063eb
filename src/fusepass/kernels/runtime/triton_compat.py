"""The parts of Gluon and of Triton's launcher that differ between the tested releases, under one name each.

Only the Gluon kernels need them, so this module is never imported with another release. `hopper.py` lists the releases.
"""

import hashlib
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from triton import knobs
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.runtime import driver

from fusepass.kernels.runtime import machine_code
from fusepass.kernels.runtime.hopper import release

RELEASE = release()
_PTX_EDIT = hashlib.sha256(inspect.getsource(machine_code).encode()).hexdigest()
_COMPILING = threading.Lock()  # Triton has one hook for the whole process

barrier = gl.barrier if RELEASE >= (3, 7) else gl.thread_barrier
tma_load = tma.async_load if RELEASE >= (3, 8) else tma.async_copy_global_to_shared
tma_store = tma.async_store if RELEASE >= (3, 8) else tma.async_copy_shared_to_global
async_load = async_copy.async_load if RELEASE >= (3, 8) else async_copy.async_copy_global_to_shared
reinterpret = gl.shared_memory_descriptor.reinterpret if RELEASE >= (3, 9) else gl.shared_memory_descriptor._reinterpret


def tensor_map_encoder(metadata: dict[str, Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The driver's function that encodes a TMA descriptor, and its arguments between the address and the shape."""
    utils = driver.active.utils
    encode = utils.fill_tma_descriptor_tiled if RELEASE >= (3, 7) else utils.fill_tma_descriptor
    element = metadata["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[metadata["elem_type"]]
    return encode, (metadata["swizzle"], *element, metadata["block_size"])


def without_encoding(launch: Callable[..., None]) -> Callable[..., None]:
    """The C function inside the wrapper with which Triton encodes a launch's descriptors."""
    return inspect.getclosurevars(launch).nonlocals["launcher"]


@contextmanager
def compiling_gluon() -> Iterator[None]:
    """Under Triton 3.9, the kernels that this thread compiles inside get their PTX `without_operand_copies`.

    The ptxas 12.9 of earlier releases drops those copies itself. 13.4 keeps them, runs out of registers, and then
    waits for each of attention's matrix instructions before it starts the next.
    """
    if RELEASE < (3, 9):
        yield
        return
    thread, other_hook = threading.get_ident(), None

    def hook(*pipeline: Any) -> tuple[str, str] | None:
        if threading.get_ident() != thread:
            return other_hook(*pipeline) if other_hook else ("", "0")
        if not pipeline:  # Triton asks for additions to its two cache keys
            return _PTX_EDIT, _PTX_EDIT
        stages, make_ptx = pipeline[1], pipeline[1]["ptx"]
        stages["ptx"] = lambda *module: machine_code.without_operand_copies(make_ptx(*module))
        return None

    with _COMPILING:
        other_hook, knobs.runtime.add_stages_inspection_hook = knobs.runtime.add_stages_inspection_hook, hook
        try:
            yield
        finally:
            knobs.runtime.add_stages_inspection_hook = other_hook
