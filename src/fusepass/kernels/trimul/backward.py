"""The backward's allocations and launches, from x and the saved a, b and t. Norms, layers and gates are recomputed.

    first half     out_gate_bwd, wgrad (Wo), layer_norm_bwd (to dt), bmm_bwd (to da and db), wgrad_reduce
    second half    in_gate_bwd, wgrad (the other five layers), layer_norm_bwd (to dx), wgrad_reduce

Gradients of layers' results are contiguous [pairs, width] matrices in the model's dtype. All sums are in a fixed order.
"""

import torch

from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.trimul import config
from fusepass.kernels.trimul.bmm import bmm_bwd
from fusepass.kernels.trimul.call import Call
from fusepass.kernels.trimul.config import Width
from fusepass.kernels.trimul.fallback import fusepass_trimul_fallback_in, fusepass_trimul_fallback_in_gate_bwd
from fusepass.kernels.trimul.in_proj import fusepass_trimul_in_gate_bwd
from fusepass.kernels.trimul.layer_norm import Record
from fusepass.kernels.trimul.layer_norm_bwd import NormConfig, fusepass_trimul_layer_norm_bwd
from fusepass.kernels.trimul.out_proj import fusepass_trimul_out_gate_bwd
from fusepass.kernels.trimul.spec import SIDES, BackwardSpec
from fusepass.kernels.trimul.tiles import Pairs
from fusepass.kernels.wgrad import Group, LayerSums, Total, add_up, tile_sums


@planned
def backward(plan: LaunchPlan, buffers: list[Buffer], half: BackwardSpec, eps: float, out_eps: float) -> list[Buffer]:
    """Gives the `Shapes.gradient_kinds` of one half of the backward."""
    return _Backward(plan, buffers, half, eps, out_eps).run(half)


class _Backward(Call):
    """One call of the backward op."""

    def run(self, half: BackwardSpec) -> list[Buffer]:
        self.kinds = self.gradient_kinds(half)
        self.results: dict[str, Buffer] = {}
        self.totals: dict[str, Total] = {}  # where each parameter's partial sums lie
        if half.is_first:
            self._first_half()
        else:
            self._second_half()
        add_up(self.plan, {self._allocated(name): total for name, total in self.totals.items()})
        return [self.results[name] for name in self.kinds]

    def _first_half(self) -> None:
        """From dy to da and db, or to t's gradient where t was given."""
        dt = self._out_proj_bwd() if self.spec.has_back else self._dy_as_planes()
        if not (dt and self.spec.has_front):
            return
        da, db = self._result("a"), self._result("b")
        assert da and db
        bmm_bwd(self, self.given["a"], self.given["b"], dt, da, db)
        if self.config.scaled:  # once more if the forward fell back, since the saved a and b then lack bits
            a, b, table = self.plan.empty(*self.kinds["a"]), db, self.given["table"]
            args = (self.pairs("x", self.dim), self.eps, self.given["weights"], table, a, b)
            self.launch_fallback(fusepass_trimul_fallback_in, *args, self.batch, self.n, self.pitch)
            bmm_bwd(self, a, b, dt, da, db, table)

    def _second_half(self) -> None:
        """From da, db and the gate's gradient to x."""
        given, x, record = self.given, self.pairs("x", self.dim), self._new_record(self.config.dim)
        d_sides = self.plan.empty(self.pairs_shape(2 * self.config.side_rows), self.spec.working)
        tokens, registers = min(self.config.in_tokens, 64), config.in_bwd_registers(self.config)
        inputs = (given["a"], given["b"], x, self.eps, given["weights"], given["table"])
        tiles, sizes = self.tiles(tokens), (self.batch, self.n, self.pitch)
        args = (*inputs, record, d_sides, *sizes, self.stagger(tiles, registers), tokens)
        self.launch_tiles(fusepass_trimul_in_gate_bwd, tiles, registers, *args)
        if self.config.scaled:
            self.launch_fallback(fusepass_trimul_fallback_in_gate_bwd, *inputs, d_sides, *sizes)

        gradients = (d_sides, given["logits"]) if self.config.gate_width else (d_sides,)
        self._wgrad((*SIDES, "gate"), gradients, record.normed)
        self._layer_norm_bwd("norm", gradients, x, record.moments, self._result("x"), added=self.pairs("dy", self.dim))

    def _out_proj_bwd(self) -> Buffer | None:
        """From dy back through the gate, Wo and the norm. Gives t's gradient, if anything needs it."""
        plan, given, gate, working = self.plan, self.given, self.spec.gate, self.spec.working
        t, dy = plan.contiguous(given["t"]), given["dy"]
        keep, by_channel = self.keep()
        logits = given.get("logits") if self.spec.has_front else self.pairs("logits", self.config.gate_width)
        as_it_is = gate != "last" and not keep and dy.meta.is_contiguous() and dy.meta.dtype == working
        d_update = dy if as_it_is else plan.empty(self.pairs_shape(self.dim), working)
        d_logits, record = self._result("logits"), self._new_record(self.config.hidden)

        inputs = (self.pairs("dy", self.dim), t, self.out_eps, self.pairs("x", self.dim), self.eps, logits, keep)
        results = (record, None if as_it_is else d_update, d_logits if gate == "last" else None)
        args = (*inputs, given["weights"], given["table"], *results, self.n, self.pitch, self.area, by_channel)
        tiles, registers = self.tiles(self.config.out_tokens), config.out_registers(self.config)
        self.launch_tiles(fusepass_trimul_out_gate_bwd, tiles, registers, *args)
        self._wgrad(("out",), (d_update,), record.normed)

        dt = self._new_dt() if "a" in self.kinds else self._result("t")
        first_gate = (logits, d_logits) if gate == "first" else (None, None)
        self._layer_norm_bwd("out_norm", (d_update,), t, record.moments, dt, first_gate)
        plan.free(d_update)
        return dt

    def _dy_as_planes(self) -> Buffer:
        """Where t is the result, its gradient is dy: padded, and split into bf16 parts."""
        n, parts = self.n, self.config.dt_parts

        def step(dy: torch.Tensor, dt: torch.Tensor) -> None:
            planes = dt if dt.shape[-1] == n else dt.zero_()[..., :n, :n]
            for index, part in enumerate(planes.unflatten(0, (parts, *dy.shape[:-2]))):
                part.copy_(dy)
                if index + 1 < parts:
                    dy = dy.float() - part

        dt = self._new_dt()
        self.plan.call(step, self.given["dy"], dt)
        return dt

    def _wgrad(self, layers: tuple[str, ...], gradients: tuple[Buffer, ...], normed: Buffer) -> None:
        """Launches the partial sums of these layers' wanted weight and bias gradients, and frees `normed`."""
        names = [f"{layer}_{kind}" for layer in layers for kind in ("weight", "bias")]
        if wanted := [name for name in names if name in self.kinds]:
            biases, pairs = any(name.endswith("bias") for name in wanted), self.batch * self.n**2
            sums = LayerSums(self.plan, [Group(gradients, normed, biases)], self.config.plain_parts, pairs)
            sums.launch(pairs)
            side, gate_row = self.config.side_rows, sums.first_rows()[1]
            first_rows = dict(zip(SIDES, (0, 8, side, side + 8), strict=True)) | {"gate": gate_row, "out": 0}
            for name in wanted:
                layer = name.rpartition("_")[0]
                self.totals[name] = sums.total(first_rows[layer], self.kinds[name][0], interleaved=layer in SIDES)
        self.plan.free(normed)

    def _layer_norm_bwd(
        self,
        norm: str,
        gradients: tuple[Buffer, ...],
        source: Buffer | Pairs | None,
        moments: Buffer,
        result: Buffer | None,
        first_gate: tuple[Buffer | Pairs | None, Buffer | None] = (None, None),  # its logits, and their gradient
        added: Pairs | None = None,
    ) -> None:
        """Launches the backward of a norm and of the layers that read it."""
        to_input, has_front = norm == "norm", self.spec.has_front
        wanted = [name for name in (f"{norm}_weight", f"{norm}_bias") if name in self.kinds]
        logits, d_logits = first_gate
        if not (wanted or result or d_logits):
            return
        width, pitch = (self.config.dim, self.n) if to_input else (self.config.hidden, self.pitch)
        tile = config.layer_norm_bwd_tile(width, self.config, self.plan.capability)
        tiles = self.tiles(tile.rows, pitch**2)
        sums = self.plan.empty([tiles, 2, width.padded], torch.float32) if wanted else None
        if sums:
            self.totals |= {name: tile_sums(sums, name.endswith("bias"), width.size) for name in wanted}
        parts = self.config.dt_parts if has_front and not to_input else 1
        constants = (NormConfig(to_input, has_front, parts, width.size, width.padded, *tile.shape), self.config)
        inputs = (gradients, self.given["plain"], self.given["table"], source, moments, logits, d_logits, added)
        args = (*inputs, result, sums, self.batch, self.n, pitch, self.area)
        self.plan.launch(fusepass_trimul_layer_norm_bwd, (tiles,), *args, *constants, **tile.options)

    def _result(self, name: str) -> Buffer | None:
        """Allocates the gradient of this name, if it is wanted."""
        return self._allocated(name) if name in self.kinds else None

    def _allocated(self, name: str) -> Buffer:
        self.results[name] = self.plan.empty(*self.kinds[name])
        return self.results[name]

    def _new_record(self, width: Width) -> Record:
        normed = self.plan.empty(self.pairs_shape(self.config.plain_parts * width.padded), self.plain_dtype)
        return Record(normed, self.plan.empty(self.pairs_shape(2), torch.float32))

    def _new_dt(self) -> Buffer:
        return self.plan.empty(self.planes_shape(self.config.dt_parts * self.hidden), torch.bfloat16)
