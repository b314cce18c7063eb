"""Allocates and launches each half of the backward. It gives what `Layout.gradients` lists."""

from __future__ import annotations

import torch
import triton

from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.stagger import plan_stagger
from fusepass.kernels.trimul.backward import tiles
from fusepass.kernels.trimul.backward.bmm import bmm_bwd, product_parts
from fusepass.kernels.trimul.backward.gate import fusepass_trimul_in_gate_bwd, fusepass_trimul_out_gate_bwd
from fusepass.kernels.trimul.backward.layer_norm import fusepass_trimul_layer_norm_bwd
from fusepass.kernels.trimul.backward.wgrad import (
    Shares,
    Total,
    fusepass_trimul_wgrad,
    fusepass_trimul_wgrad_reduce,
)
from fusepass.kernels.trimul.fallback.backward import fusepass_trimul_fallback_in, fusepass_trimul_fallback_in_gate_bwd
from fusepass.kernels.trimul.layout import Layout
from fusepass.kernels.trimul.plan import Width, round_up
from fusepass.kernels.trimul.spec import SIDES, BackwardSpec
from fusepass.kernels.trimul.stages import Stages, input_bytes, one_warpgroup
from fusepass.kernels.trimul.tokens import Pairs, Record


@planned
def backward(
    program: LaunchPlan, buffers: list[Buffer], half: BackwardSpec, eps: float, out_eps: float
) -> list[Buffer]:
    given = dict(zip(half.given, buffers, strict=True))
    layout = Layout.of_backward(half, buffers[0], input_bytes(given), program.capability)
    stages = _FirstHalf if half.is_first else _SecondHalf
    return stages(program, given, layout, eps, out_eps).gradients(half)


class _Half(Stages):
    def run(self) -> None:
        raise NotImplementedError

    def gradients(self, half: BackwardSpec) -> list[Buffer]:
        self.kinds = self.layout.gradients(half)
        self.results: dict[str, Buffer] = {}
        self.totals: dict[str, Total] = {}
        self.shares: Buffer | None = None
        self.sums: Buffer | None = None
        self.run()
        self._add_up()
        return [self.results[name] for name in self.kinds]

    def result(self, name: str) -> Buffer | None:
        """Allocates the gradient of this name, if it is wanted."""
        if name in self.kinds:
            self.results[name] = self.program.empty(*self.kinds[name])
        return self.results.get(name)

    def record(self, width: Width) -> Record:
        normed = self.program.empty(self.layout.pairs(self.plan.plain_parts * width.padded), self.layout.plain_dtype)
        return Record(normed, self.program.empty(self.layout.pairs(2), torch.float32))

    def wgrad(self, layers: tuple[str, ...], gradients: tuple[Buffer, ...], normed: Buffer, width: Width) -> None:
        """Launches the partial sums of these layers' wanted weight and bias gradients, and frees `normed`."""
        layout, names = self.layout, [f"{layer}_{kind}" for layer in layers for kind in ("weight", "bias")]
        if wanted := [name for name in names if name in self.kinds]:
            tile = tiles.wgrad(width, self.plan, self.program.capability)
            height, gate_height = [*(gradient.shape[-1] for gradient in gradients), 0][:2]
            gate_row, pitch = round_up(height, tile.rows), width.padded + 16
            rows, biases = gate_row + round_up(gate_height, tile.rows), any(name.endswith("bias") for name in wanted)
            sizes = height, gate_height, gate_row, rows, width.padded, pitch
            constant = Shares(*sizes, biases, self.plan.plain_parts, *tile[:3])
            blocks, pairs = rows // tile.rows * triton.cdiv(width.padded, tile.columns), layout.batch * layout.n**2
            share = round_up(triton.cdiv(pairs, max(2, self.program.processors // blocks)), tile.depth)
            self.shares = self.program.empty([triton.cdiv(pairs, share), rows, pitch], torch.float32)
            grid = blocks, self.shares.shape[0]
            self.program.launch(
                fusepass_trimul_wgrad, grid, gradients, normed, self.shares, pairs, share, constant, **tile.options
            )

            side = self.plan.side_rows
            first_rows = dict(zip(SIDES, (0, 8, side, side + 8), strict=True)) | {"gate": gate_row, "out": 0}
            for name in wanted:
                layer, _, kind = name.rpartition("_")
                start = first_rows[layer] * pitch + width.padded * (kind == "bias")
                count, columns = (*self.kinds[name][0], 1)[:2]
                self.totals[name] = Total(False, start, count, columns, pitch, rows * pitch, layer in SIDES)
        self.program.free(normed)

    def layer_norm_bwd(
        self,
        norm: str,
        gradients: tuple[Buffer, ...],
        source: Buffer | Pairs | None,
        moments: Buffer,
        result: Buffer | None,
        gate: tuple[Buffer | Pairs | None, Buffer | None] = (None, None),
        added: Pairs | None = None,
    ) -> None:
        """Launches the backward of a norm and of the layers that read it.

        `gate` is the logits of a gate that comes first, and their gradient.
        """
        layout, to_input, ours = self.layout, norm == "norm", self.spec.has_front
        wanted = [name for name in (f"{norm}_weight", f"{norm}_bias") if name in self.kinds]
        if not (wanted or result or gate[1]):
            return
        width, pitch = (self.plan.dim, layout.n) if to_input else (self.plan.hidden, layout.pitch)
        tile = tiles.layer_norm_bwd(width, self.plan, self.program.capability)
        grid = self.tiles(tile.rows, pitch**2)
        if wanted:
            self.sums = self.program.empty([grid[0], 2, width.padded], torch.float32)
        for name in wanted:
            self.totals[name] = Total(True, width.padded * name.endswith("bias"), 1, width.size, 0, 2 * width.padded)
        parts = product_parts(layout) if ours and not to_input else 1
        constant = tiles.Norm(to_input, ours, parts, width.size, width.padded, *tile[:3])
        args = (gradients, self.given["plain"], self.given["table"], source, moments, *gate, added, result, self.sums)
        sizes = (layout.batch, layout.n, pitch, layout.area)
        self.program.launch(fusepass_trimul_layer_norm_bwd, grid, *args, *sizes, constant, self.plan, **tile.options)

    def _add_up(self) -> None:
        if not self.totals:
            return
        results, totals = tuple(map(self.result, self.totals)), tuple(self.totals.values())
        grid = max(triton.cdiv(total.rows * total.columns, total.block) for total in totals), len(totals)
        sources = [item for source in (self.shares, self.sums) for item in (source, source.shape[0] if source else 0)]
        self.program.launch(fusepass_trimul_wgrad_reduce, grid, results, *sources, totals, num_warps=8)


class _FirstHalf(_Half):
    """From dy to da and db, or to t's gradient where t was given."""

    def run(self) -> None:
        dt = self._through_the_back() if self.spec.has_back else self._padded()
        if dt and self.spec.has_front:
            da, db = self.result("a"), self.result("b")
            assert da and db
            bmm_bwd(self.program, self.given["a"], self.given["b"], dt, da, db, self.layout, None)
            if self.plan.scaled:
                self._fall_back(dt, da, db)

    def _fall_back(self, dt: Buffer, da: Buffer, db: Buffer) -> None:
        """Overwrites da and db if the forward fell back, since the saved a and b then lack bits."""
        layout, table = self.layout, self.given["table"]
        a, b = self.program.empty(*self.kinds["a"]), db
        args = (self.pairs("x", layout.dim), self.eps, self.given["weights"], table, a, b)
        constants = (
            layout.batch,
            layout.n,
            layout.pitch,
            len(layout.masks),
            self.spec.select,
            self.plan.for_fallback(),
        )
        self.program.launch(
            fusepass_trimul_fallback_in, self.fallback_grid(), *args, *constants, **self.fallback_options()
        )
        bmm_bwd(self.program, a, b, dt, da, db, layout, table)

    def _product_gradient(self) -> Buffer:
        return self.program.empty(self.layout.planes(product_parts(self.layout) * self.layout.hidden), torch.bfloat16)

    def _padded(self) -> Buffer:
        n, parts = self.layout.n, product_parts(self.layout)

        def step(dy: torch.Tensor, dt: torch.Tensor) -> None:
            planes = dt if dt.shape[-1] == n else dt.zero_()[..., :n, :n]
            for index, part in enumerate(planes.unflatten(0, (parts, *dy.shape[:-2]))):
                part.copy_(dy)
                if index + 1 < parts:
                    dy = dy.float() - part

        dt = self._product_gradient()
        self.program.call(step, self.given["dy"], dt)
        return dt

    def _through_the_back(self) -> Buffer | None:
        program, layout, plan = self.program, self.layout, self.plan
        t, dy, (keep, by_channel) = program.contiguous(self.given["t"]), self.given["dy"], self.keep()
        logits = self.pairs("logits", plan.gate_width) if plan.gate_from == "rows" else self.given.get("logits")
        as_it_is = plan.gate != "last" and not keep and dy.meta.is_contiguous() and dy.meta.dtype == layout.working
        d_update = dy if as_it_is else program.empty(layout.pairs(layout.dim), layout.working)
        d_logits, record = self.result("logits"), self.record(plan.hidden)

        tokens, registers = tiles.out_gate_bwd(plan, program.capability)
        inputs = (self.pairs("dy", layout.dim), t, self.out_eps, self.pairs("x", layout.dim), self.eps, logits, keep)
        results = (record, None if as_it_is else d_update, d_logits if plan.gate == "last" else None)
        args = (*inputs, self.given["weights"], self.given["table"], *results, layout.n, layout.pitch, layout.area)
        constants = (by_channel, self.spec.has_front, tokens, plan)
        program.launch(fusepass_trimul_out_gate_bwd, self.tiles(tokens), *args, *constants, **one_warpgroup(registers))
        self.wgrad(("out",), (d_update,), record.normed, plan.hidden)

        dt = self._product_gradient() if "a" in self.kinds else self.result("t")
        gate = (logits, d_logits) if plan.gate == "first" else (None, None)
        self.layer_norm_bwd("out_norm", (d_update,), t, record.moments, dt, gate)
        program.free(d_update)
        return dt


class _SecondHalf(_Half):
    """From da, db and the gate's gradient to x."""

    def run(self) -> None:
        program, layout, plan, given = self.program, self.layout, self.plan, self.given
        x, record = self.pairs("x", layout.dim), self.record(plan.dim)
        d_sides = program.empty(layout.pairs(2 * plan.side_rows), layout.working)
        tokens, registers = tiles.in_gate_bwd(plan, program.capability)
        grid = self.tiles(tokens)
        inputs = (given["a"], given["b"], x, self.eps, given["weights"], given["table"])
        sizes, masks = (layout.batch, layout.n, layout.pitch), (len(layout.masks), self.spec.select)
        args = (*inputs, record, d_sides, *sizes, plan_stagger(program, grid[0], registers, plan.stagger_ns))
        program.launch(fusepass_trimul_in_gate_bwd, grid, *args, *masks, tokens, plan, **one_warpgroup(registers))
        if plan.scaled:
            again = (*inputs, d_sides, *sizes, *masks, plan.for_fallback())
            program.launch(
                fusepass_trimul_fallback_in_gate_bwd, self.fallback_grid(), *again, **self.fallback_options()
            )

        gradients = (d_sides, given["logits"]) if plan.gate_width else (d_sides,)
        self.wgrad((*SIDES, "gate"), gradients, record.normed, plan.dim)
        self.layer_norm_bwd("norm", gradients, x, record.moments, self.result("x"), added=self.pairs("dy", layout.dim))
