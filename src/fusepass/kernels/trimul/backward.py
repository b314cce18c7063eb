"""The backward's allocations and launches, from x and the saved a, b and t. Norms, layers and gates are recomputed.

    first half     out_gate_bwd, wgrad (Wo), layer_norm_bwd (to dt), bmm_bwd (to da and db), wgrad_reduce
    second half    in_gate_bwd, wgrad (the other five layers), layer_norm_bwd (to dx), wgrad_reduce

On Hopper one Gluon kernel may stand for a half's gate_bwd and layer_norm_bwd, and `unfold` then follows its wgrad.

Gradients of layers' results are contiguous [pairs, width] matrices in the model's dtype. All sums are in a fixed order.
"""

import torch

from fusepass.kernels.constants import round_up
from fusepass.kernels.parts import LIFT
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.trimul import config
from fusepass.kernels.trimul.bmm import bmm_bwd
from fusepass.kernels.trimul.call import Call
from fusepass.kernels.trimul.config import Width
from fusepass.kernels.trimul.fallback import fusepass_trimul_fallback_in, fusepass_trimul_fallback_in_gate_bwd
from fusepass.kernels.trimul.hopper import config as hopper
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
        elif "x" in self.kinds and hopper.takes_backward(self, "x"):
            self._second_half_sm90()
        else:
            self._second_half()
        add_up(self.plan, {self._allocated(name): total for name, total in self.totals.items()})
        return [self.results[name] for name in self.kinds]

    def _first_half(self) -> None:
        """From dy to da and db, or to t's gradient where t was given."""
        if "a" in self.kinds and hopper.takes_backward(self, "x", "dy"):
            dt: Buffer | None = self._out_proj_bwd_sm90()
        else:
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

    def _out_proj_bwd_sm90(self) -> Buffer:
        """As `_out_proj_bwd`, in one pass."""
        from fusepass.kernels.trimul.hopper.out_proj_bwd import fusepass_trimul_out_bwd_sm90

        plan, given, (keep, by_channel) = self.plan, self.given, self.keep()
        tiles, pairs = self.tiles(hopper.WARPGROUP_TOKENS), self.batch * self.n**2
        normed, d_update = self._workspace(("out", "out_norm"), pairs, self.hidden, self.dim)
        d_logits, dt = self._allocated("logits"), self._new_dt()
        inputs = (self.pairs("dy", self.dim), given["t"], self.out_eps, self.pairs("x", self.dim), self.eps, keep)
        args = (*inputs, given["weights"], given["table"], normed, d_update, d_logits, dt)
        sizes, grid = (tiles, self.n, self.pitch, self.area), (min(tiles, plan.processors),)
        plan.launch(fusepass_trimul_out_bwd_sm90, grid, *args, *sizes, by_channel, self.config, maxnreg=248)
        if normed and d_update:
            products = LayerSums(plan, [Group((d_update,), normed, biases=True)], 1, pairs)
            products.launch(pairs)
            plan.free(normed, d_update)
            self._unfold(("out",), "out_norm", products)
        return dt

    def _second_half_sm90(self) -> None:
        """As `_second_half`, in one pass. It takes half of the tiles at a time, so that its workspace is no peak."""
        from fusepass.kernels.trimul.hopper.in_proj_bwd import fusepass_trimul_in_bwd_sm90

        plan, given, layers, products = self.plan, self.given, (*SIDES, "gate"), None
        tiles = self.tiles(hopper.WARPGROUP_TOKENS)
        step = round_up(tiles // 2, 2 * plan.processors)  # every warpgroup then has as many
        room = min(step, tiles) * hopper.WARPGROUP_TOKENS
        normed, d_sides = self._workspace((*layers, "norm"), room, self.dim, 2 * self.config.side_rows)
        if normed and d_sides:
            products = LayerSums(plan, [Group((own,), normed, True) for own in (d_sides, given["logits"])], 1, room)
        d_logits, x, added = (self.pairs(name, self.dim) for name in ("logits", "x", "dy"))
        inputs = (given["a"], given["b"], d_logits, x, self.eps, added, given["weights"], given["table"])
        args = (*inputs, normed, d_sides, self._allocated("x"), self.batch, self.n, self.pitch, self.area)
        for first in range(0, tiles, step):
            end, skipped = min(first + step, tiles), self._pairs_before(first)
            grid = (min(end - first, plan.processors),)
            plan.launch(fusepass_trimul_in_bwd_sm90, grid, *args, first, end, skipped, self.config, maxnreg=248)
            if products:
                products.launch(self._pairs_before(end) - skipped, (0, skipped))
        if products:
            self._unfold(layers, "norm", products)

    def _pairs_before(self, tile: int) -> int:
        """How many tokens before a warpgroup's tile are no padding."""
        item, place = divmod(tile * hopper.WARPGROUP_TOKENS, self.area)
        row, column = divmod(place, self.pitch)
        return item * self.n**2 + min(row * self.n + min(column, self.n), self.n**2)

    def _workspace(self, owners: tuple[str, ...], tokens: int, *widths: int) -> list[Buffer | None]:
        """A matrix of each width if a parameter of these layers or norms needs its gradient, and otherwise None."""
        wanted = any(name.rpartition("_")[0] in owners for name in self.kinds)
        return [self.plan.empty([tokens, width], self.spec.working) if wanted else None for width in widths]

    def _unfold(self, layers: tuple[str, ...], norm: str, products: LayerSums) -> None:
        """Launches the gradients of these layers' and their norm's parameters, from sums that lack its γ and β."""
        from fusepass.kernels.trimul.hopper.unfold import fusepass_trimul_unfold_sm90

        width = self.dim if norm == "norm" else self.hidden
        shares = tuple(products.total(0, (width,), group).shares for group in range(2 if norm == "norm" else 1))
        (count, _, pitch), rows = shares[0].shape, sum(own.shape[1] for own in shares)
        wanted = [name for name in (f"{norm}_weight", f"{norm}_bias") if name in self.kinds]
        sums = self.plan.empty([rows, 2, width], torch.float32) if wanted else None
        if sums:
            self.totals |= {name: tile_sums(sums, name.endswith("bias"), width) for name in wanted}
        names = [f"{layer}_{kind}" for layer in layers for kind in ("weight", "bias")]
        results = tuple(self._result(name) or shares[0] for name in names)  # Triton 3.6 takes no None in a tuple
        args = (shares, count, self.given["plain"], self.given["table"], results, sums)
        constants = (tuple(name in self.kinds for name in names), pitch, self.config)
        self.plan.launch(fusepass_trimul_unfold_sm90, (rows,), *args, *constants)

    def _dy_as_planes(self) -> Buffer:
        """Where t is the result, its gradient is dy: padded, and split into bf16 parts."""
        n, parts = self.n, self.config.dt_parts

        def step(dy: torch.Tensor, dt: torch.Tensor) -> None:
            planes = dt if dt.shape[-1] == n else dt.zero_()[..., :n, :n]
            for index, part in enumerate(planes.unflatten(0, (parts, *dy.shape[:-2]))):
                part.copy_(dy)
                if index + 1 < parts:
                    dy = (dy.float() - part) * (LIFT.value if parts == 3 else 1)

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
