"""Launch plans: an op's allocations and launches, worked out once for each layout of its arguments, and replayed.

A kernel's host code is written against `Buffer`s, which stand for tensors, and adds its steps to a `LaunchPlan`:

    @planned
    def scale(plan, buffers, factor):
        (x,) = buffers
        y = plan.empty(x.shape, x.meta.dtype)
        plan.launch(scale_kernel, (x.shape[0],), x, y, x.strides, factor, num_warps=4)
        return y

    y = scale([x], 2.0)  # the body runs only the first time for this layout of x and this factor

Planning every call anew makes a host-bound step two to four times as long (ESMFold's block, Llama, T5, LFM2). A plan
holds sizes and compiled kernels, never a tensor.
"""

import functools
import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import cuda
from fusepass.kernels.runtime import builds, hopper
from fusepass.kernels.runtime.launcher import Address, Descriptor, Unspecialized, direct_launcher, replaced

_MOST_KEYS = 4096  # in `_plans`
_MOST_LAYOUTS = 32  # under one key
_LARGEST_GRID = 2**31 - 1, 65535, 65535  # so whatever grows with the data goes on the first axis
DEFAULT_OPTIONS = {"enable_fp_fusion": True}  # Triton's own default follows the environment, and is to change in 3.10
_META = torch.device("meta")

Step = Callable[[list[Any], list[int], int], None]  # given the slots' tensors, their addresses and the stream


@dataclass(frozen=True, eq=False)
class Buffer:
    """Stands for a tensor while a plan is made: the memory in a slot, seen with the layout of a meta tensor."""

    slot: int  # the inputs have the first ones, and each allocation has the next
    meta: Tensor
    offset: int | None = None  # in bytes, if it is one of several vectors in the slot

    @property
    def shape(self) -> torch.Size:
        return self.meta.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.meta.stride()

    def tensor(self, tensors: list[Any]) -> Tensor:
        """Its real tensor during a run, in the shape that the slot was given or allocated with."""
        if self.offset is None:
            return tensors[self.slot]
        return tensors[self.slot].view(torch.uint8).narrow(0, self.offset, self.meta.nbytes).view(self.meta.dtype)


@functools.cache
def capability(device: torch.device) -> int:
    """The device's compute capability: 90 for sm_90.

    The interpreter runs with an H100's tiles, so that tests on a CPU cover those.
    """
    if device.type != "cuda":
        return 90
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def processors(device: torch.device) -> int:
    """The number of the GPU's streaming multiprocessors, or 0 in the interpreter."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 0


class LaunchPlan:
    """The steps of one call of an op: allocations, launches and torch calls, on numbered slots.

    The public methods only add steps. `planned` makes the plan, hands it to the function that fills it, and runs it.
    The first run goes through Triton, which compiles the kernels. Later ones hand new addresses straight to those.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.capability = device, capability(device)
        self.processors, self.hopper = processors(device), hopper.runs_on(device.type, self.capability)
        self._current_stream = cuda.stream_getter(device)
        self._slots = 0
        self._misaligned: set[int] = set()
        self._steps: list[Step] = []
        self._is_direct = False  # whether its launches go past Triton
        self._result: int | list[int] = []  # the slots to give back
        self._fits: Callable[..., bool]  # whether tensors have the layouts that it was made for

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Buffer:
        """Adds an allocation, like `torch.empty` or `torch.empty_strided`."""
        meta = torch.empty(shape, dtype=dtype, device=_META)
        buffer = self._new_buffer(meta if strides is None else meta.as_strided(shape, strides))
        allocate = functools.partial(cuda.allocator(self.device), tuple(shape), buffer.strides, dtype)
        slot = buffer.slot

        def step(tensors: list[Any], addresses: list[int], stream: int) -> None:
            tensors[slot] = tensor = allocate()
            addresses[slot] = tensor.data_ptr()

        self._steps.append(step)
        return buffer

    def vectors(self, *kinds: tuple[int, torch.dtype]) -> list[Buffer]:
        """Adds one allocation for vectors of these lengths and dtypes."""
        metas = [torch.empty(length, dtype=dtype, device=_META) for length, dtype in kinds]
        *offsets, end = itertools.accumulate((-(-meta.nbytes // 512) * 512 for meta in metas), initial=0)
        slot = self.empty([end // 4], torch.float32).slot
        return [Buffer(slot, meta, offset) for meta, offset in zip(metas, offsets, strict=True)]

    def free(self, *buffers: Buffer) -> None:
        """Drops the buffers' tensors at this point, so that later allocations can use their memory."""
        slots = [buffer.slot for buffer in buffers]

        def step(tensors: list[Any], addresses: list[int], stream: int) -> None:
            for slot in slots:
                tensors[slot] = None

        self._steps.append(step)

    def call(self, function: Callable[..., Any], *buffers: Buffer) -> None:
        """Adds a call of `function` on the slots' tensors, in the shapes that they were given or allocated with."""
        self._steps.append(lambda tensors, addresses, stream: function(*[buffer.tensor(tensors) for buffer in buffers]))

    def launch(self, kernel: Any, grid: Sequence[int], *args: Any, **options: Any) -> None:
        """Adds a kernel's launch to the plan.

        Buffers among `args`, also in tuples, become pointers. A `Descriptor` has one as its base.
        """
        if any(map(operator.gt, grid, _LARGEST_GRID)):
            raise ValueError(f"the tensors are too large for one launch of {kernel.__name__}: split their batch")
        if Descriptor in map(type, args):  # encoding one needs the thread to have a context, which this gives it
            self.call(torch.cuda.is_current_stream_capturing)
        self._steps.append(_Launch(kernel, (*grid, 1, 1)[:3], args, DEFAULT_OPTIONS | options, self.device))

    def contiguous(self, buffer: Buffer) -> Buffer:
        """The buffer if it is contiguous, and otherwise a copy that is."""
        if buffer.meta.is_contiguous():
            return buffer
        copy, shape, strides = self.empty(buffer.shape, buffer.meta.dtype), buffer.shape, buffer.strides
        self.call(lambda target, source: target.copy_(source.as_strided(shape, strides)), copy, buffer)
        return copy

    def batched(self, buffer: Buffer, shape: Sequence[int], trailing: int) -> Buffer:
        """The buffer broadcast to `shape`, with all but the `trailing` dimensions as one. It is copied if need be."""
        buffer = Buffer(buffer.slot, buffer.meta.expand(shape))
        try:
            return Buffer(buffer.slot, buffer.meta.view(-1, *shape[-trailing:]))
        except (RuntimeError, ValueError):
            return self.batched(self.contiguous(buffer), shape, trailing)

    def is_aligned(self, buffer: Buffer) -> bool:
        """Whether the buffer is aligned to 16 bytes, on every call of this plan."""
        return buffer.slot not in self._misaligned

    def _new_buffer(self, meta: Tensor) -> Buffer:
        self._slots += 1
        return Buffer(self._slots - 1, meta)

    def _input_buffer(self, tensor: Tensor) -> Buffer:
        if tensor.data_ptr() & 15:
            self._misaligned.add(self._slots)
        return self._new_buffer(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META))

    def _run(self, inputs: list[Tensor], addresses: list[int]) -> Any:
        """Runs the steps on these tensors, and gives the results."""
        spare = [0] * (self._slots - len(inputs))
        tensors = [*inputs, *spare]
        addresses += spare
        stream = self._current_stream()
        for step in self._steps:
            step(tensors, addresses, stream)
        result = self._result
        return tensors[result] if type(result) is int else list(map(tensors.__getitem__, result))  # type: ignore[arg-type]

    def _build_ahead(self) -> None:
        """Starts to build all its kernels."""
        for step in self._steps:
            if isinstance(step, _Launch):
                step.build_ahead(lambda buffer: builds.Pointer(buffer.meta.dtype, self.is_aligned(buffer)))

    def _make_direct(self) -> None:
        """Has the launches skip Triton. It waits for a second call: a growing sequence has many layouts only once."""
        self._steps = [step.direct() if isinstance(step, _Launch) else step for step in self._steps]
        self._is_direct = True


# The newest first, under a key that is quick to make.
_plans: OrderedDict[tuple[Any, ...], list[LaunchPlan]] = OrderedDict()


def planned(build: Callable[..., Buffer | list[Buffer]]) -> Callable[..., Any]:
    """Turns `build(plan, buffers, *settings)` into a function of `(tensors, *settings)`.

    It gives a tensor or a list of them, as `build` does. The settings are hashable, and the tensors are on the
    current device. For meta tensors it launches nothing, and only starts to build the kernels for the current GPU.
    """

    @functools.wraps(build)
    def run(tensors: list[Tensor], *settings: Any) -> Any:
        addresses = list(map(Tensor.data_ptr, tensors))
        misaligned = functools.reduce(operator.or_, addresses) & 15 and tuple(address & 15 for address in addresses)
        distinct, repeats = (tensors, ()) if len(set(addresses)) == len(addresses) else _without_repeats(tensors)
        key = build, tensors[0].shape, len(tensors), misaligned, repeats, settings
        known = _plans.get(key, ())
        for plan in known:
            if plan._fits(*distinct):
                if not plan._is_direct:
                    plan._make_direct()
                return plan._run(tensors, addresses)
        is_ahead = tensors[0].is_meta
        plan = LaunchPlan(torch.device("cuda", torch.cuda.current_device()) if is_ahead else tensors[0].device)
        built = build(plan, [plan._input_buffer(tensor) for tensor in tensors], *settings)
        plan._result = built.slot if isinstance(built, Buffer) else [buffer.slot for buffer in built]
        if is_ahead:
            plan._build_ahead()
            return built.meta if isinstance(built, Buffer) else [buffer.meta for buffer in built]
        if len(_plans) >= _MOST_KEYS:
            _plans.popitem(last=False)  # the oldest
        results = plan._run(tensors, addresses)  # before it is kept, so that every launch of a kept plan has its kernel
        plan._fits = cuda.layout_check(distinct)
        _plans[key] = [plan, *known][:_MOST_LAYOUTS]
        return results

    return run


def _without_repeats(tensors: list[Tensor]) -> tuple[list[Tensor], tuple[int, ...]]:
    """Each object once, as the layout check demands, and where each of `tensors` first stands."""
    first: dict[int, int] = {}
    repeats = tuple(first.setdefault(id(tensor), at) for at, tensor in enumerate(tensors))
    return [tensors[at] for at in first.values()], repeats


def launch_through_triton(
    kernel: Any, grid: tuple[int, ...], device: torch.device, args: Sequence[Any], options: Any
) -> Any:
    """Launches through Triton, which compiles if need be. Gives the compiled kernel, or None in the interpreter."""
    if device.type != "cuda":
        from fusepass.kernels.runtime.interpreter import interpret

        return interpret(kernel, grid, tuple(replaced(args, Unspecialized, int)))
    args = replaced(args, Descriptor, Descriptor.for_triton)
    compiled = builds.build(kernel, args, options)
    compiled[grid](*args)
    return compiled


class _Launch:
    """A step that goes through Triton, and keeps the kernel that it got."""

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any], device: torch.device
    ) -> None:
        self._kernel, self._options, self._device = kernel, options, device
        self._grid, self._args, self._compiled = grid, args, None

    def __call__(self, tensors: list[Any], addresses: list[int], stream: int) -> None:
        args = replaced(self._args, Buffer, lambda buffer: buffer.tensor(tensors))
        self._compiled = launch_through_triton(self._kernel, self._grid, self._device, args, options=self._options)

    def build_ahead(self, stand_in: Callable[[Buffer], builds.Pointer]) -> None:
        builds.build_ahead(self._kernel, replaced(self._args, Buffer, stand_in), self._options)

    def direct(self) -> Step:
        """The same launch without Triton's argument binding. The interpreter has no such way."""
        if self._compiled is None:
            return self
        return direct_launcher(self._compiled, self._grid, replaced(self._args, Buffer, _address))


def _address(buffer: Buffer) -> Address:
    return Address(f"addresses[{buffer.slot}]" + (f" + {buffer.offset}" if buffer.offset else ""))
