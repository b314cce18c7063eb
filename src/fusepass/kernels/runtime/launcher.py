"""Kinds of kernel argument, and the direct launcher, which skips what Triton would repeat on every call."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any


class Unspecialized(int):
    """An integer argument whose value Triton must not specialize on, as it would for 1 or a multiple of 16.

    Triton's own `do_not_specialize` does not reach into tuples, and cannot depend on the other arguments.
    """


def unspecialized(numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(Unspecialized, numbers))


def aligned_together(strides: Sequence[int]) -> tuple[int, ...]:
    """Strides as a kernel's argument: unspecialized, unless all are multiples of 16.

    It is of no use to the compiler that only some are. It must still see a stride of 1.
    """
    if not any(stride & 15 for stride in strides if stride != 1):
        return tuple(strides)
    return tuple(stride if stride == 1 else Unspecialized(stride) for stride in strides)


@dataclass(frozen=True)
class Descriptor:
    """A tensor of which a Gluon kernel copies blocks by TMA. It must be a whole argument, and not inside a tuple.

    Its base and all strides but the last, which is 1, are multiples of 16 bytes. What lies outside `shape` reads as 0.
    """

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block: Sequence[int]

    def for_triton(self) -> Any:
        """Gluon's `TensorDescriptor`. Blocks of 8 rows or more are swizzled, as the tensor cores want them."""
        from triton.experimental.gluon.language import NVMMASharedLayout
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        size = self.base.dtype.itemsize
        swizzle = min(128, self.block[-1] * size) if self.block[-2] >= 8 else 0
        layout = NVMMASharedLayout(swizzle, 8 * size, len(self.block))
        return TensorDescriptor(self.base, list(self.shape), list(self.strides), list(self.block), layout)


def replaced(args: Sequence[Any], kind: type, replace: Callable[[Any], Any]) -> list[Any]:
    """`args`, with `replace` applied to whatever is of this kind, also inside tuples and descriptors."""
    result = list(args)
    for at, arg in enumerate(args):
        if type(arg) is kind:
            result[at] = replace(arg)
        elif isinstance(arg, tuple):
            result[at] = tuple.__new__(type(arg), replaced(arg, kind, replace))
        elif type(arg) is Descriptor and type(arg.base) is kind:
            result[at] = Descriptor(replace(arg.base), arg.shape, arg.strides, arg.block)
    return result


def as_compiled(args: Sequence[Any]) -> list[Any]:
    """The arguments for which the kernel is built. An unspecialized number keeps only its width."""
    return replaced(args, Unspecialized, lambda number: 3 if -(2**31) <= number < 2**31 else 2**32 + 3)


class Address(str):
    """An argument that changes with each replay, as Python source such as "addresses[2] + 512" or "stream"."""


@dataclass(frozen=True)
class _Call:
    """An argument that a call computes on each replay."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


def direct_launcher(compiled: Any, grid: Sequence[int], args: Sequence[Any]) -> Callable[..., None]:
    """Builds a function of `(tensors, addresses, stream)` that makes the C call in which Triton's launch ends.

    The function is compiled from source, with all that is the same on each replay bound as constants:

        lambda tensors, addresses, stream: launch(_0, _1, _2, stream, _3, ..., addresses[0], (addresses[1], _9,))

    The compiled kernel's own launcher would add 15% to a host-bound step (ESMFold's block, Llama, T5).
    """
    no_hooks = None, None, None
    has_descriptors = Descriptor in map(type, args)
    preamble = *grid, Address("stream"), compiled.function, compiled.packed_metadata, *no_hooks
    function, args = _c_launch(compiled.run, (*preamble, *args))
    if has_descriptors:
        from fusepass.kernels.runtime.triton_compat import without_encoding

        function, args = without_encoding(function), _encoded(args, iter(compiled.metadata.tensordesc_meta))
    constants: list[Any] = []

    def source_of(items: Sequence[Any]) -> str:
        words = []
        for item in items:
            if isinstance(item, tuple) and _has_address(item):
                words.append(f"({source_of(item)},)")
            elif type(item) is Address:
                words.append(item)
            elif type(item) is _Call:
                words.append(f"{source_of([item.function])}({source_of(item.args)})")
            else:
                words.append(f"_{len(constants)}")
                constants.append(item)
        return ", ".join(words)

    return _factory(source_of(args), len(constants))(function, *constants)


def _has_address(items: tuple[Any, ...]) -> bool:
    """Whether anything in a tuple changes with each replay."""
    kinds = set(map(type, items))
    return Address in kinds or _Call in kinds or any(_has_address(item) for item in items if isinstance(item, tuple))


def _c_launch(launcher: Any, args: tuple[Any, ...]) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The C function under Triton's launcher, and the arguments that it would be given, which differ by release.

    A launcher that allocates scratch memory or instruments the kernel must run each time.
    """
    if launcher.global_scratch_size or launcher.profile_scratch_size or getattr(launcher, "gsan_enabled", False):
        return launcher, args
    given: list[tuple[Any, ...]] = []
    spy = copy.copy(launcher)
    spy.launch = lambda *inner: given.append(inner)
    spy(*args)
    return launcher.launch, given[0]


def _encoded(args: Sequence[Any], formats: Iterator[Any]) -> tuple[Any, ...]:
    """`args` as Triton would hand them on: each descriptor becomes its tensor map, its shape and its strides."""
    from fusepass.kernels.runtime.triton_compat import tensor_map_encoder

    flat: list[Any] = []
    for arg in args:
        if type(arg) is Descriptor:
            encode, element = tensor_map_encoder(next(formats))
            zero_padding = 0
            tensor_map = _Call(encode, (arg.base, *element, list(arg.shape), list(arg.strides), zero_padding))
            flat += tensor_map, *arg.shape, *arg.strides
        else:  # from Triton 3.7 on, the kernel's own arguments are one tuple
            flat.append(_encoded(arg, formats) if type(arg) is tuple else arg)
    return tuple(flat)


@functools.lru_cache(maxsize=1024)
def _factory(arguments: str, constants: int) -> Callable[..., Any]:
    """Compiles a function that binds the C function and the constants, and gives the direct launcher.

    It is shared by all lengths, since compiling the expression takes longer than planning a launch.
    """
    names = "".join(f", _{at}" for at in range(constants))
    return eval(f"lambda launch{names}: lambda tensors, addresses, stream: launch({arguments})")
