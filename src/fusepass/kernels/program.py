"""An op's host side as a program: allocations and launches, worked out once for each layout of its arguments.

Going through Triton's argument binding on every call would cost more than the kernels take at a few hundred
residues. A program holds sizes and compiled kernels, never a tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from fusepass import compat

_MOST_PROGRAMS = 1024  # for each op

Step = Callable[[list[Any], list[int], int], None]  # given the slots' tensors, their addresses and the stream


@dataclass(frozen=True, eq=False)
class Buffer:
    """Stands for the memory in a slot, seen with the shape, strides and dtype of a meta tensor."""

    slot: int
    meta: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.meta.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.meta.stride()


def capability(device: torch.device) -> int:
    """90 for sm_90. The interpreter runs with an H100's tiles, so that tests on a CPU cover those."""
    if device.type != "cuda":
        return 90
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


class Program:
    def __init__(self, device: torch.device) -> None:
        self.device, self.capability = device, capability(device)
        self._slots = 0
        self._steps: list[Step] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Buffer:
        meta = torch.empty(shape, dtype=dtype, device="meta")
        buffer = self._new_buffer(meta if strides is None else meta.as_strided(shape, strides))
        allocate = functools.partial(compat.allocator(self.device), tuple(shape), buffer.strides, dtype)
        slot = buffer.slot

        def step(tensors: list[Any], addresses: list[int], stream: int) -> None:
            tensors[slot] = tensor = allocate()
            addresses[slot] = tensor.data_ptr()

        self._steps.append(step)
        return buffer

    def free(self, buffer: Buffer) -> None:
        """Lets later allocations use its memory."""
        self._steps.append(lambda tensors, addresses, stream: tensors.__setitem__(buffer.slot, None))

    def call(self, function: Callable[..., Any], *buffers: Buffer) -> None:
        """Calls `function` on the slots' tensors, in the shapes that they were given or allocated with."""
        slots = [buffer.slot for buffer in buffers]
        self._steps.append(lambda tensors, addresses, stream: function(*[tensors[slot] for slot in slots]))

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Buffers among `args`, in tuples too, become pointers."""
        self._steps.append(_Launch(kernel, (*grid, 1, 1)[:3], args, options, self.device))

    def contiguous(self, buffer: Buffer) -> Buffer:
        if buffer.meta.is_contiguous():
            return buffer
        copy, shape, strides = self.empty(buffer.shape, buffer.meta.dtype), buffer.shape, buffer.strides
        self.call(lambda target, source: target.copy_(source.as_strided(shape, strides)), copy, buffer)
        return copy

    def batched(self, buffer: Buffer, shape: Sequence[int], trailing: int) -> Buffer:
        """Broadcast to `shape`, with all but the `trailing` dimensions as one. It is copied only if it must be."""
        buffer = Buffer(buffer.slot, buffer.meta.expand(shape))
        try:
            return Buffer(buffer.slot, buffer.meta.view(-1, *shape[-trailing:]))
        except (RuntimeError, ValueError):
            return self.batched(self.contiguous(buffer), shape, trailing)

    def _new_buffer(self, meta: Tensor) -> Buffer:
        self._slots += 1
        return Buffer(self._slots - 1, meta)

    def _stand_in(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return self._new_buffer(torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device="meta"))
        return [self._stand_in(item) for item in arg] if isinstance(arg, list) else arg

    def _run(self, tensors: list[Any], addresses: list[int]) -> list[Any]:
        spare = [0] * (self._slots - len(tensors))
        tensors += spare
        addresses += spare
        stream = driver.active.get_current_stream(self.device.index) if self.device.type == "cuda" else 0
        for step in self._steps:
            step(tensors, addresses, stream)
        return tensors


def programmed(build: Callable[..., Buffer]) -> Callable[..., Tensor]:
    """Turns `build(program, *args)`, which sees buffers for tensors, into a function of the tensors themselves.

    Arguments are tensors, hashable values and flat lists of both. The first is a tensor on the current device.
    """
    programs: dict[tuple[Any, ...], tuple[Program, int]] = {}

    @functools.wraps(build)
    def run(*args: Any) -> Tensor:
        tensors, addresses, layout = [], [], [args[0].device]
        for arg in args:
            for item in arg if type(arg) is list else (arg,):
                if isinstance(item, Tensor):
                    address = item.data_ptr()
                    tensors.append(item)
                    addresses.append(address)
                    layout += (item.shape, item.stride(), item.dtype, address & 15)
                else:
                    layout.append(item)
            layout.append(len(layout))
        key = tuple(layout)
        entry = programs.get(key)
        if entry is None:
            if len(programs) >= _MOST_PROGRAMS:
                programs.clear()
            program = Program(args[0].device)
            entry = programs[key] = program, build(program, *map(program._stand_in, args)).slot
        return entry[0]._run(tensors, addresses)[entry[1]]

    return run


def launch_slowly(kernel: Any, grid: tuple[int, ...], device: torch.device, args: Sequence[Any], options: Any) -> Any:
    """Triton's own way in, which compiles if need be. Gives the compiled kernel, or None in the interpreter."""
    if device.type == "cuda":
        return kernel.run(*args, grid=grid, warmup=False, **options)
    from fusepass.kernels.interpreter import interpret

    return interpret(kernel, grid, tuple(args))


class _Launch:
    """After the first time, it hands addresses straight to the compiled kernel."""

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any], device: torch.device
    ) -> None:
        self._slowly = functools.partial(launch_slowly, kernel, grid, device, options=options)
        self._grid, self._bind = grid, _binder(args)
        self._directly: Callable[..., None] | None = None

    def __call__(self, tensors: list[Any], addresses: list[int], stream: int) -> None:
        if self._directly is not None:
            self._directly(*self._bind(addresses), stream=stream)
        elif (compiled := self._slowly(self._bind(tensors))) is not None:
            self._directly = compiled[self._grid]


def _binder(args: tuple[Any, ...]) -> Callable[[list[Any]], tuple[Any, ...]]:
    """A function from the slots' contents to `args` with those in the buffers' places.

    It is one generated expression, so that no call has to walk the tuples.
    """
    constants: list[Any] = []

    def constant(value: Any) -> str:
        constants.append(value)
        return f"constants[{len(constants) - 1}]"

    def expression(arg: Any) -> str:
        if isinstance(arg, Buffer):
            return f"slots[{arg.slot}]"
        if isinstance(arg, tuple):
            return f"new({constant(type(arg))}, ({''.join(expression(item) + ', ' for item in arg)}))"
        return constant(arg)

    return eval(f"lambda slots: {expression(args)}", {"constants": constants, "new": tuple.__new__})
