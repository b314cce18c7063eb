"""The parts of Gluon and of Triton's launcher that differ between the tested releases, under one name each.

Only the Gluon kernels need them, so this module is never imported with another release. `hopper.py` lists the releases.
"""

import inspect
from collections.abc import Callable
from typing import Any

from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.runtime import driver

from fusepass.kernels.runtime import machine_code
from fusepass.kernels.runtime.hopper import release

RELEASE = release()
_MAKE_PTX = CUDABackend.make_ptx
_GLUON_KERNELS: set[str] = set()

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


def drop_operand_copies(kernel: Any) -> None:
    """From now on, under Triton 3.9, this Gluon kernel's PTX is made `without_operand_copies`.

    The ptxas 12.9 of earlier releases drops those copies itself. 13.4 keeps them, runs out of registers, and then
    waits for each of attention's matrix instructions before it starts the next.
    """
    _GLUON_KERNELS.add(kernel.__name__)


def _make_ptx(backend: Any, module: Any, metadata: dict[str, Any], *settings: Any) -> str:
    ptx = _MAKE_PTX(backend, module, metadata, *settings)
    return machine_code.without_operand_copies(ptx) if metadata["name"] in _GLUON_KERNELS else ptx


if RELEASE >= (3, 9):  # Triton's own hook for this would change the cache key of every kernel in the process
    CUDABackend.make_ptx = _make_ptx
