"""One launch of a Gluon kernel: its sizes, and its tensors as descriptors or as pointers with strides."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton

from fusepass.kernels.attention.call import Axes, Call, View
from fusepass.kernels.attention.hopper import config as hopper_config
from fusepass.kernels.attention.hopper.config import Config, Work
from fusepass.kernels.runtime.launcher import Descriptor, unspecialized

_REGISTERS = {2: 168, 3: 128, 4: 96}  # for each thread at the start, by the number of consumers


class Outer(NamedTuple):
    """The sizes of the three outer axes, or a matrix's coordinates on them."""

    slow: Any
    middle: Any
    fast: Any


class Shape(NamedTuple):
    """A launch's sizes. A program owns `rows` and loops over the other length: queries and keys, but for dK and dV."""

    outer: Outer
    rows: Any
    loop_length: Any
    diagonal: Any  # the highest key − query that a causal mask keeps


class Strided(NamedTuple):
    """A tensor with dense rows that a kernel writes without TMA."""

    base: Any
    outer_strides: Outer
    row_stride: Any


@dataclass(frozen=True)
class Launch:
    """A Gluon kernel's launch that can run. It is to be made only if it `pays`."""

    call: Call
    kind: str
    config: Config
    axes: Axes
    work: Work
    pair_bias: View | None
    key_bias: View | None

    @property
    def pays(self) -> bool:
        return hopper_config.pays(self.kind, self.config.dim, self.config.causal or self.config.listed, self.work)

    @property
    def shape(self) -> Shape:
        diagonal = self.call.steps[0].band.upper if self.config.causal else 0
        outer = Outer(*unspecialized((1, 1, *self.axes.sizes)[-3:]))
        return Shape(outer, *unspecialized((self.work.rows, self.work.loop_length, diagonal)))

    def descriptor(self, view: View | None, rows: int, columns: int = 0, matrices: int = 1) -> Descriptor | None:
        """A view, if there is one, for TMA copies of so many rows and columns: by default a head's channels."""
        if view is None:
            return None
        strides, sizes = (*self.outer_strides(view), *view.strides[-2:]), (*self.shape.outer, *view.shape[-2:])
        shape = [int(size) if stride else 1 for size, stride in zip(sizes, strides, strict=True)]
        block = [1, 1, matrices, rows, columns or self.config.dim]
        return Descriptor(view.buffer, shape, [stride or 8 for stride in strides], block)

    def strided(self, view: View, unit: int = 1) -> Strided:
        *outer, row = unspecialized([stride // unit for stride in (*self.outer_strides(view), view.strides[-2])])
        return Strided(view.buffer, Outer(*outer), row)

    def outer_strides(self, view: View) -> tuple[int, ...]:
        return (0, 0, *self.axes.outer_strides(view))[-3:]

    def add(self, kernel: Any, *args: Any, programs: int = 0, registers: int = 0) -> None:
        """Adds the launch to the call's plan, by default with the tile scheduler's grid."""
        config, shape = self.config, self.shape
        blocks = triton.cdiv(shape.rows, config.rows)
        tiles = shape.outer.slow * shape.outer.middle * triton.cdiv(shape.outer.fast, config.matrices) * blocks
        grid = (programs or min(self.work.processors, tiles),)
        scales = self.call.scales(late=not config.pair_bias, split_fp16=config.split_fp16)
        options = {"num_warps": 4, "maxnreg": registers or _REGISTERS[config.consumers], "enable_fp_fusion": False}
        self.call.plan.launch(kernel, grid, *args, shape, scales, config, **options)
