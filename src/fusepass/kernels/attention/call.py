"""One attention call on the host: its tensors as the kernels address them, and its steps bound to their values."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fusepass._torch.strides import dense_strides
from fusepass.kernels.attention.config import StaticStep, Tiles, Work, choose_tiles, padded, preparing_pays
from fusepass.kernels.attention.scores import Aux, CallInfo, Scales, StepValues
from fusepass.kernels.attention.spec import MASKED_OUT, MASKS, Band, Spec, block_mask_pays
from fusepass.kernels.attention.tiles import SPLIT_FP16_SCALE
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.runtime.launcher import aligned_together, unspecialized

_LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True, eq=False)
class View:
    """A buffer seen as any number of outer axes, then rows and columns."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # zero along an axis of size 1
    padding: tuple[int, int] = (0, 0)  # queries and keys past the end that may be read, in a copy of an aux tensor
    is_packed: bool = False  # it is a mask, and each element has the bits of several keys

    @staticmethod
    def of(buffer: Buffer, shape: Sequence[int] | None = None, strides: Sequence[int] | None = None) -> View:
        shape, strides = tuple(shape or buffer.shape), strides or buffer.strides
        return View(buffer, shape, tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True)))

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.meta.dtype

    @property
    def distinct(self) -> tuple[int, ...]:
        """Its shape, with 1 wherever it only repeats itself."""
        return tuple(size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def span(self) -> int:
        """A bound on offsets within one matrix, with room for a ragged tile."""
        return sum((size + 256) * stride for size, stride in zip(self.shape[-2:], self.strides[-2:], strict=True))

    @property
    def reach(self) -> int:
        """How many elements lie from its first to its last. It has more than that if they overlap."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def transposed(self, a: int, b: int) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
        return replace(self, shape=tuple(shape), strides=tuple(strides))


class Axes:
    """The outer axes in the order in which programs count through them, merged wherever all the views allow.

    The `inner` ones come last, and `shared` is the product of their sizes. The `near` ones come just before.
    """

    def __init__(
        self, shape: Sequence[int], views: Sequence[View], inner: Collection[int] = (), near: Collection[int] = ()
    ) -> None:
        self._axes: list[int] = []
        sizes: list[int] = []
        for axis in sorted((a for a, size in enumerate(shape) if size > 1), key=lambda a: (a in inner, a in near)):
            if sizes and all(view.strides[self._axes[-1]] == view.strides[axis] * shape[axis] for view in views):
                self._axes[-1], sizes[-1] = axis, sizes[-1] * shape[axis]
            else:
                self._axes.append(axis)
                sizes.append(shape[axis])
        self.sizes = tuple(sizes) or (1,)
        self.count, self.shared = math.prod(shape), math.prod(shape[axis] for axis in inner)

    def outer_strides(self, view: View) -> tuple[int, ...]:
        return tuple(view.strides[axis] for axis in self._axes) or (0,)

    def argument(self, view: View, unit: int = 1) -> tuple[Any, ...]:
        """A view as the kernel argument that `tiles.matrix` reads.

        The outer strides change with the length, and in units of 8 the compiler knows enough of them.
        """
        outer = [stride // unit for stride in self.outer_strides(view)]
        row, column = view.strides[-2] // unit, view.strides[-1]
        if unit == 8:
            return view.buffer, *unspecialized(outer), row, column
        return view.buffer, *aligned_together((*outer, row, column))

    def unspecialized_argument(self, view: View) -> tuple[Any, ...]:
        """As `argument`, with no stride specialized. It is for a small table, which is not read in vectors."""
        return view.buffer, *unspecialized((*self.outer_strides(view), *view.strides[-2:]))


class Results(NamedTuple):
    """What the forward writes. The first stands in for any other that it does not save."""

    out: View
    saved_out: View  # the result for the backward: with `Spec.saves_copy` in fp32, which spares δ a rounding error
    stats: View  # [..., 2, Lq]: each row's maximum, and the binary logarithm of its sum


class BackwardTensors(NamedTuple):
    """What the backward reads beside the operands, and what it writes."""

    d_out: View
    saved_out: View
    stats: View
    deltas: View  # [..., 1, Lq]: δ, which is each row's dO · O
    d_q: View
    d_k: View
    d_v: View


class DryPlan(LaunchPlan):
    """A plan that is never run. Its `inputs` stand for tensors without memory, as if their storage were aligned."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(tensors[0].device)
        metas = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors]
        self.inputs = [Buffer(-1, meta) for meta in metas]
        self._offsets = {b: x.storage_offset() * x.itemsize for b, x in zip(self.inputs, tensors, strict=True)}

    def is_aligned(self, buffer: Buffer) -> bool:
        return not self._offsets.get(buffer, 0) % 16


class Call:
    """A spec with its tensors and numbers, and the plan to which its launches are added."""

    def __init__(
        self, plan: LaunchPlan, buffers: Sequence[Buffer], spec: Spec, numbers: Sequence[float], limits: Sequence[int]
    ) -> None:
        self.plan, self.spec = plan, spec
        self.scale, self.dropout_rate, *step_numbers = numbers
        self.q, self.k, self.v, *aux = map(View.of, buffers)
        self.summary = None if spec.summarized is None else aux.pop()
        self.dtype, self.keys = self.q.dtype, self.k.shape[-2]
        limits = [min(max(limit, -self.queries), self.keys) for limit in limits]
        self.steps = []
        for n, (step, number) in enumerate(zip(spec.steps, step_numbers, strict=True)):
            band = Band(limits[2 * n], limits[2 * n + 1]) if step.band else None
            tensor = aux.pop(0) if step.tensor else None
            if tensor and n == spec.summarized and step.kind in MASKS:
                tensor = replace(tensor.transposed(-2, -1), is_packed=True)
            self.steps.append(step._replace(number=number, tensor=tensor, band=band))
        self._other_aux = aux  # the sinks, and dropout's random numbers
        self.tall = False  # the forward sets it
        self.masked_stay_low: Buffer | None = None  # from `check_lifts`, once a launch needs it
        self.out_of_range: Buffer | None = None  # split-fp16's flag, if the call tries that

    @property
    def step_tensors(self) -> list[View]:
        return [step.tensor for step in self.steps if step.tensor]

    @property
    def aux(self) -> list[View]:
        return self.step_tensors + self._other_aux

    @property
    def random_numbers(self) -> list[View]:
        """Dropout's, if there is any: those of the queries and those of the keys, each as a row."""
        return [self._other_aux[-2].transposed(-2, -1), self._other_aux[-1]] if self.spec.dropout else []

    @property
    def outer(self) -> tuple[int, ...]:
        return self.q.shape[:-2]

    @property
    def queries(self) -> int:
        return self.q.shape[-2]

    @property
    def scores(self) -> int:
        return math.prod(self.outer) * self.queries * self.keys

    @property
    def block_mask_pays(self) -> bool:
        return block_mask_pays(self.keys, self.scores, any(step.kind not in MASKS for step in self.steps))

    @property
    def width(self) -> int:
        """The size of the wider kind of head, padded."""
        return padded(max(self.q.shape[-1], self.v.shape[-1]))

    @property
    def groups(self) -> list[int]:
        """The outer axes along which heads share K and V."""
        return [axis for axis, size in enumerate(self.outer) if self.k.shape[axis] < size]

    def replace_aux(self, change: Callable[[View], View]) -> None:
        self.steps = [step._replace(tensor=step.tensor and change(step.tensor)) for step in self.steps]
        self._other_aux = list(map(change, self._other_aux))

    def unpadded(self, buffer: Buffer) -> View:
        """The statistics or δ, without the padding of their rows."""
        return View.of(buffer, (*buffer.shape[:-1], self.queries))

    def new_vectors(self, count: int) -> View:
        """Allocates so many numbers for each query."""
        return self.unpadded(self.plan.empty(self.spec.vectors_shape(self.q.shape, count), torch.float32))

    def new_results(self, saves: bool) -> Results:
        """Allocates what the forward writes."""
        shape = (*self.outer, self.queries, self.v.shape[-1])
        out = View.of(self.plan.empty(shape, self.dtype, dense_strides(shape, self.spec.order)))
        if not saves:
            return Results(out, out, out)
        saved_out = View.of(self.plan.empty(shape, torch.float32)) if self.spec.saves_copy else out
        return Results(out, saved_out, self.new_vectors(2))

    def new_gradients(self, d_out: View, saved_out: View, stats: View, orders: Sequence[int]) -> BackwardTensors:
        """Allocates δ, dQ, dK and dV. `orders` has the memory orders of those three, one after another."""
        written, rank = [self.new_vectors(1)], len(self.q.shape)
        for n, view in enumerate((self.q, self.k, self.v)):
            strides = dense_strides(view.shape, orders[n * rank : (n + 1) * rank])
            written.append(View.of(self.plan.empty(view.shape, self.dtype, strides)))
        return BackwardTensors(d_out, saved_out, stats, *written)

    def follows_a_hold(self, n: int) -> bool:
        return n > 0 and self.steps[n - 1].kind == "hold"

    def static_step(self, n: int) -> StaticStep:
        """The compile-time form of step `n`."""
        step = self.steps[n]
        lower, upper = step.band or (-self.queries, self.keys)
        return StaticStep(
            kind=step.kind,
            index=n,
            aux=self.aux.index(step.tensor) if step.tensor else -1,
            inverted=step.inverted,
            packed=bool(step.tensor and step.tensor.is_packed),
            has_lower=lower > -self.queries,
            has_upper=upper < self.keys,
            scaled=step.number != 1,
            joins=self.follows_a_hold(n),
            zeroes=self.spec.safe_softmax and step.number == -math.inf,
        )

    def components(self, split_fp16: bool) -> int:
        """How many half-precision numbers hold one element of an operand."""
        return 1 if self.dtype != torch.float32 else 2 + (self.spec.precision == "highest") - split_fp16

    def work(self, kernel: str, split_fp16: bool = False) -> Work:
        """What the choice of this kernel's tiles depends on."""
        varies_along_keys = any(step.tensor and step.tensor.strides[-1] for step in self.steps)
        is_large = preparing_pays(self.scores) if self.width > 128 else self.block_mask_pays
        return Work(
            kernel,
            arithmetic="split_fp16" if split_fp16 else "fp32" if self.dtype == torch.float32 else "half",
            components=self.components(split_fp16),
            width=self.width,
            tile_bytes=sum(1 if view.is_packed else view.dtype.itemsize for view in self.aux if all(view.strides[-2:])),
            queries=self.queries,
            keys=self.keys,
            light=len(self.steps) <= 2 and not self.spec.dropout,
            masks_keys=varies_along_keys and is_large,
            tall=self.tall,
        )

    def tiles(self, kernel: str, split_fp16: bool = False) -> Tiles:
        return choose_tiles(self.work(kernel, split_fp16), self.plan.capability)

    def may_scale_late(self, split_fp16: bool) -> bool:
        """Whether the scale can wait until the softmax's exponent.

        The masks' numbers are then divided by the scale. One may be cut to fp32's range, but two would become equal.
        """
        if not 2**-40 < self.scale < 2**40 or self.spec.sinks or any(step.kind not in MASKS for step in self.steps):
            return False
        if self.dtype == torch.float16 and self.spec.rounds and any(step.kind == "penalty" for step in self.steps):
            return False  # see `Config.absorbs`
        limit = _LARGEST / 16 * self._product_scale(split_fp16)
        return sum(limit < abs(step.number) < math.inf for step in self.steps) <= 1

    def _product_scale(self, split_fp16: bool) -> float:
        return self.scale / (SPLIT_FP16_SCALE.value**2 if split_fp16 else 1)

    def scales(self, late: bool, split_fp16: bool) -> Scales:
        """The kernels' factors. With a `late` scale the scores stay in the units of Q Kᵀ."""
        scale = self._product_scale(split_fp16)
        unit = scale if late else 1.0
        exponent = math.log2(math.e) * unit
        return Scales(
            product=scale,
            exponent=exponent,
            coarse_exponent=min(1.0, 2.0 ** math.floor(math.log2(exponent))),
            masked_level=MASKED_OUT / 2 / unit,
            dropout=1 / (1 - self.dropout_rate) if self.dropout_rate < 1 else 0.0,
            gradient=self.scale,
            drop_below=min(round(self.dropout_rate * 2**32), 2**32 - 1) - 2**31,
        )

    def info(self, axes: Axes, band: Band, late: bool = False, split_fp16: bool = False) -> CallInfo:
        """The run-time argument that the portable kernels share. A 0 stands in for whatever is absent."""
        unit = self._product_scale(split_fp16) if late else 1.0
        steps = []
        for step in self.steps:
            number = step.number if math.isinf(step.number) else min(max(step.number / unit, -_LARGEST), _LARGEST)
            steps.append(StepValues(number, *(step.band or (0, 0))))
        aux = [Aux(axes.argument(x), self.queries + x.padding[0], self.keys + x.padding[1]) for x in self.aux]
        return CallInfo(
            sizes=axes.sizes,
            queries=self.queries,
            keys=self.keys,
            aux=tuple(aux) or 0,
            steps=tuple(steps) or 0,
            scales=self.scales(late, split_fp16),
            lower=band.lower,
            upper=band.upper,
            masked_stay_low=self.masked_stay_low or 0,
            out_of_range=self.out_of_range or 0,
        )
