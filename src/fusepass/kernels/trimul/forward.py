"""Allocates the workspace and launches the stages. Operands are named as in `fusepass.kernels.trimul.spec`.

The Gluon kernels are imported where they are launched, since an untested Triton may be unable to import them.
"""

from __future__ import annotations

import torch

from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.stagger import plan_stagger
from fusepass.kernels.trimul import crop, pack, plan
from fusepass.kernels.trimul.contract import contract
from fusepass.kernels.trimul.fallback.forward import block_edge, fusepass_trimul_fallback_fwd, workspace_size
from fusepass.kernels.trimul.hopper import plan as hopper
from fusepass.kernels.trimul.layout import Layout
from fusepass.kernels.trimul.output import fusepass_trimul_out_fwd
from fusepass.kernels.trimul.project import fusepass_trimul_in_fwd
from fusepass.kernels.trimul.spec import SIDES, Spec
from fusepass.kernels.trimul.stages import Stages, input_bytes, one_warpgroup
from fusepass.kernels.trimul.tokens import Band, Pairs


@planned
def forward(
    program: LaunchPlan, buffers: list[Buffer], spec: Spec, eps: float, out_eps: float, cublas: bool, training: bool
) -> Buffer | list[Buffer]:
    """Launches the forward's stages.

    `cublas` says whether it may take the contraction. In `training`, `Layout.saved`'s tensors follow the result.
    """
    given = dict(zip(spec.names, buffers, strict=True))
    layout = Layout.of_forward(spec, given, input_bytes(given), program.capability)
    stages = _Forward(program, given, layout, eps, out_eps)
    result = stages.run(cublas, training)
    return [result, *map(stages.held.__getitem__, layout.saved())] if training else result


class _Forward(Stages):
    held: dict[str, Buffer]
    x: Pairs | None
    roles: hopper.Roles | None

    def run(self, cublas: bool, training: bool) -> Buffer:
        program, layout = self.program, self.layout
        self.x, in_pieces = self.pairs("x", layout.dim), not training and layout.n > plan.LONG
        self.roles = None if in_pieces else hopper.roles(program, layout, self.x)
        self._allocate(training, in_pieces)
        self._pack()
        cublas = cublas and not (training and layout.n <= plan.SHORT)
        if not self.spec.has_front:
            t, logits = program.contiguous(self.given["t"]), self.pairs("logits", self.plan.gate_width)
            self._output(t, logits, out := program.empty(*layout.result()))
            self._fall_back(t, logits, out)
            return out
        t = self._product_in_pieces(cublas) if in_pieces else self._product(cublas, training)
        out = program.empty(*layout.result())
        if not self.spec.has_back:
            args = (t, self.held["table"], out, layout.n, layout.pitch, layout.area, self.plan)
            program.launch(crop.fusepass_trimul_crop, self.tiles(crop.TOKENS.value), *args)
        elif in_pieces and self.plan.gate_from == "planes":
            self._output_in_bands(t, out)
        else:
            self._output(t, self.held.get("logits"), out)
        if "t" not in self.held:
            program.free(t)
        self._fall_back(self.held.get("t"), self.held.get("logits") if training else None, out)
        return out

    def _allocate(self, training: bool, in_pieces: bool) -> None:
        kinds = self.layout.saved()
        if training:
            self.held = {name: self.program.empty(*kind) for name, kind in kinds.items()}
            return
        names = ["weights", "table", *["logits"] * ("logits" in kinds and not in_pieces)]
        vectors = [(torch.Size(shape).numel(), dtype) for shape, dtype in map(kinds.__getitem__, names)]
        self.held = dict(zip(names, self.program.vectors(*vectors), strict=True))

    def _pack(self) -> None:
        layout, from_x = self.layout, self.spec.has_front
        layers = map(self._linear, (*SIDES, "gate", "out"))
        masks = [self._mask(name) for name in layout.masks if from_x] + [None, None]
        targets = map(self.held.get, ("weights", "plain", "table"))
        args = (*layers, self._norm("norm"), self._norm("out_norm"), *masks[:2], *targets)
        sizes = (layout.batch, layout.n, plan.round_up(layout.n, plan.PITCH_STEP))
        grid = pack.grid(from_x * layout.batch * layout.area, self.plan)
        self.program.launch(
            pack.fusepass_trimul_pack,
            grid,
            *args,
            *sizes,
            bool(self.roles),
            self.plan,
            num_warps=8 if self.roles else 4,
        )

    def _project(
        self, a: Buffer | None, b: Buffer | None, channels: range, logits: Buffer | None, band: Band | None
    ) -> None:
        layout, registers = self.layout, self.plan.project_registers
        args = (self.x, self.eps, self.held["weights"], self.held["table"], a, b, logits)
        sizes, constants = (layout.batch, layout.n, layout.pitch), (len(layout.masks), self.spec.select, self.plan)
        if self.roles:
            from fusepass.kernels.trimul.hopper.project import fusepass_trimul_in_fwd_sm90

            grid = (min(*self.tiles(hopper.PROJECT_TOKENS), self.program.processors),)
            options = {"maxnreg": 168, "launch_pdl": True}  # all that three warpgroups can start with
            self.program.launch(fusepass_trimul_in_fwd_sm90, grid, *args, *sizes, *constants, self.roles, **options)
            return
        grid = self.tiles(self.plan.project_tokens, band.places if band else None)
        delays = plan_stagger(self.program, grid[0], registers, self.plan.stagger_ns)
        share = (band, delays, channels.start, len(channels))
        self.program.launch(fusepass_trimul_in_fwd, grid, *args, *sizes, *share, *constants, **one_warpgroup(registers))

    def _sides(self, channels: int) -> tuple[Buffer, Buffer]:
        kind = self.layout.planes(self.plan.parts * channels), self.layout.operand_dtype
        return self.program.empty(*kind), self.program.empty(*kind)

    def _new_product(self) -> Buffer:
        return self.program.empty(self.layout.planes(self.layout.hidden), self.layout.product_dtype)

    def _product(self, cublas: bool, training: bool) -> Buffer:
        channels = range(self.layout.hidden)
        a, b = (self.held["a"], self.held["b"]) if training else self._sides(len(channels))
        self._project(a, b, channels, self.held.get("logits"), None)
        t = self.held.get("t") or self._new_product()
        contract(self.program, a, b, t, channels, self.layout, cublas)
        if not training:
            self.program.free(a, b)
        return t

    def _product_in_pieces(self, cublas: bool) -> Buffer:
        """Computes t for half of the channels at a time, so that a and b together are no larger than t."""
        t, hidden, block = self._new_product(), self.layout.hidden, plan.ROWS // 2
        step = max(1, hidden // (2 * block)) * block
        for first in range(0, hidden, step):
            channels = range(first, min(first + step, hidden))
            a, b = self._sides(len(channels))
            self._project(a, b, channels, None, None)
            contract(self.program, a, b, t, channels, self.layout, cublas)
            self.program.free(a, b)
        return t

    def _output_in_bands(self, t: Buffer, out: Buffer) -> None:
        """The gate's logits, a quarter of the pairs at a time."""
        area = self.layout.area
        step = plan.round_up(area // 4, plan.PITCH_STEP**2)
        logits = self.program.empty([self.layout.batch * self.plan.gate_width * step], self.layout.product_dtype)
        for first in range(0, area, step):
            band = Band(first, min(step, area - first))
            self._project(None, None, range(0), logits, band)
            self._output(t, logits, out, band)
        self.program.free(logits)

    def _output(self, t: Buffer, logits: Buffer | Pairs | None, out: Buffer, band: Band | None = None) -> None:
        layout, (keep, by_channel) = self.layout, self.keep()
        x, residual = self.x if self.plan.gate_from == "recomputed" else None, self.pairs("residual", layout.dim)
        args = (t, self.out_eps, x, self.eps, logits, keep, residual, self.held["weights"], self.held["table"], out)
        sizes = (layout.n, layout.pitch, layout.area)
        if not band and (groups := hopper.groups(self.program, layout, self.x)):
            from fusepass.kernels.trimul.hopper.output import fusepass_trimul_out_fwd_sm90

            (tiles,) = self.tiles(hopper.OUTPUT_TOKENS)
            grid, options = (min(tiles, 2 // groups * self.program.processors),), {"maxnreg": 248, "launch_pdl": True}
            self.program.launch(
                fusepass_trimul_out_fwd_sm90, grid, *args, tiles, *sizes, groups, by_channel, self.plan, **options
            )
            return
        constants = (band, by_channel, self.spec.has_front, self.plan)
        grid = self.tiles(self.plan.output_tokens, band.places if band else None)
        self.program.launch(
            fusepass_trimul_out_fwd, grid, *args, *sizes, *constants, **one_warpgroup(self.plan.output_registers)
        )

    def _fall_back(self, t: Buffer | None, logits: Buffer | Pairs | None, out: Buffer) -> None:
        """Overwrites `out` if a range check asks for it. `t` and `logits` are the given or the saved ones."""
        if not self.plan.scaled:
            return
        layout, spec, (keep, by_channel) = self.layout, self.spec, self.keep()
        pitch = plan.round_up(layout.n, plan.PITCH_STEP)
        workspace = self.program.empty([workspace_size(pitch, layout.hidden)], torch.float32)
        inputs = (self.x, self.eps, t, self.out_eps, logits, keep, self.pairs("residual", layout.dim))
        args = (*inputs, self.held["weights"], self.held["table"], workspace, out)
        sizes = (layout.batch, layout.n, pitch, block_edge(pitch), int(spec.incoming))
        constants = (
            self.program.hopper,
            spec.has_back,
            by_channel,
            len(layout.masks),
            spec.select,
            self.plan.for_fallback(),
        )
        options = self.fallback_options() | {"launch_pdl": self.program.hopper}
        self.program.launch(fusepass_trimul_fallback_fwd, self.fallback_grid(), *args, *sizes, *constants, **options)

    def _mask(self, name: str) -> pack.Mask:
        if name not in self.given:
            return pack.Mask(self.held["table"], 0, 0, 0, 0)
        mask = self.batched(name, [self.layout.n, self.layout.n])
        return pack.Mask(mask, mask.strides[0], mask.strides[1], mask.strides[2], 1)

    def _vector(self, name: str) -> tuple[Buffer, int, int]:
        vector = self.given.get(name)
        return (self.held["table"], 0, 0) if vector is None else (vector, vector.strides[0], vector.shape[0])

    def _linear(self, name: str) -> pack.Linear | None:
        weight = self.given.get(f"{name}_weight")
        if weight is None:
            return None
        return pack.Linear(weight, weight.strides[0], weight.strides[1], *self._vector(f"{name}_bias"))

    def _norm(self, name: str) -> pack.Norm:
        return pack.Norm(*self._vector(f"{name}_weight"), *self._vector(f"{name}_bias"))
