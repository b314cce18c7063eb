"""The forward's allocations and launches: pack, in_fwd, bmm_fwd, out_fwd (or crop), and where scaled fallback_fwd.

The Gluon kernels are imported where they are launched, since an untested Triton may be unable to import them.
"""

import math

import torch

from fusepass.kernels.constants import round_up
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.trimul import config, fallback, pack
from fusepass.kernels.trimul.bmm import bmm_fwd
from fusepass.kernels.trimul.call import Call
from fusepass.kernels.trimul.hopper import config as hopper
from fusepass.kernels.trimul.in_proj import fusepass_trimul_in_fwd
from fusepass.kernels.trimul.out_proj import CROP_TOKENS, fusepass_trimul_crop, fusepass_trimul_out_fwd
from fusepass.kernels.trimul.spec import SIDES, Spec
from fusepass.kernels.trimul.tiles import Band, Pairs


@planned
def forward(
    plan: LaunchPlan, buffers: list[Buffer], spec: Spec, eps: float, out_eps: float, cublas: bool, training: bool
) -> Buffer | list[Buffer]:
    """Gives the result, and in `training` also `Shapes.saved_kinds`. `cublas` says whether that may contract."""
    call = _Forward(plan, buffers, spec, eps, out_eps)
    result = call.run(cublas, training)
    return [result, *call.held.values()] if training else result


class _Forward(Call):
    """One forward call. `held` has the buffers that last through all its launches."""

    def run(self, cublas: bool, training: bool) -> Buffer:
        """Plans the launches, and gives the result."""
        plan, in_pieces = self.plan, not training and self.n > config.LONG
        self.x = self.pairs("x", self.dim)
        self.roles = None if in_pieces else hopper.roles(self, self.x)
        self.held = self._allocate(training, in_pieces)
        self._pack()
        if not self.spec.has_front:
            t, logits = plan.contiguous(self.given["t"]), self.pairs("logits", self.config.gate_width)
            self._out_proj(t, logits, out := plan.empty(*self.result_kind()))
            self._fall_back(t, logits, out)
            return out
        cublas = cublas and not (training and self.n <= config.SHORT)
        t = self._product_in_pieces(cublas) if in_pieces else self._product(cublas, training)
        out = plan.empty(*self.result_kind())
        if not self.spec.has_back:
            args = (t, self.held["table"], out, self.n, self.pitch, self.area, self.config)
            plan.launch(fusepass_trimul_crop, (self.tiles(CROP_TOKENS.value),), *args)
        elif in_pieces and self.config.gate_from == "planes":
            self._out_proj_in_bands(t, out)
        else:
            self._out_proj(t, self.held.get("logits"), out)
        if "t" not in self.held:
            plan.free(t)
        self._fall_back(self.held.get("t"), self.held.get("logits") if training else None, out)
        return out

    def _allocate(self, training: bool, in_pieces: bool) -> dict[str, Buffer]:
        """All that training saves, or for inference the packed operands and the logits, in one allocation."""
        kinds = self.saved_kinds()
        if training:
            return {name: self.plan.empty(*kind) for name, kind in kinds.items()}
        names = ["weights", "table", *["logits"] * ("logits" in kinds and not in_pieces)]
        vectors = [(math.prod(shape), dtype) for shape, dtype in map(kinds.__getitem__, names)]
        return dict(zip(names, self.plan.vectors(*vectors), strict=True))

    def _pack(self) -> None:
        layers = map(self._linear, (*SIDES, "gate", "out"))
        masks = [self._mask(name) for name in self.spec.masks if self.spec.has_front] + [None, None]
        targets = map(self.held.get, ("weights", "plain", "table"))
        args = (*layers, self._norm("norm"), self._norm("out_norm"), *masks[:2], *targets)
        sizes = (self.batch, self.n, round_up(self.n, config.PITCH_STEP))
        grid = pack.grid(self.spec.has_front * self.batch * self.area, self.config)
        leads, warps = (True, 8) if self.roles else (False, 4)
        self.plan.launch(pack.fusepass_trimul_pack, grid, *args, *sizes, leads, self.config, num_warps=warps)

    def _in_proj(
        self, a: Buffer | None, b: Buffer | None, channels: range, logits: Buffer | None, band: Band | None = None
    ) -> None:
        """Writes these `channels` of a and b, and the output gate's logits, or a `band` of them."""
        args = (self.x, self.eps, self.held["weights"], self.held["table"], a, b, logits)
        sizes = (self.batch, self.n, self.pitch)
        if self.roles:
            from fusepass.kernels.trimul.hopper.in_proj import fusepass_trimul_in_fwd_sm90

            grid = (min(self.tiles(hopper.IN_TOKENS), self.plan.processors),)
            options = {"maxnreg": 168, "launch_pdl": True}  # all that three warpgroups can start with
            self.plan.launch(fusepass_trimul_in_fwd_sm90, grid, *args, *sizes, self.config, self.roles, **options)
            return
        tiles = self.tiles(self.config.in_tokens, band.places if band else None)
        registers = config.in_fwd_registers(self.config)
        share = (band, self.stagger(tiles, registers), channels.start, len(channels))
        self.launch_tiles(fusepass_trimul_in_fwd, tiles, registers, *args, *sizes, *share)

    def _new_sides(self, channels: int) -> tuple[Buffer, Buffer]:
        kind = self.planes_shape(self.config.parts * channels), self.operand_dtype
        return self.plan.empty(*kind), self.plan.empty(*kind)

    def _new_product(self) -> Buffer:
        return self.plan.empty(self.planes_shape(self.hidden), self.product_dtype)

    def _product(self, cublas: bool, training: bool) -> Buffer:
        """Computes t from x."""
        channels = range(self.hidden)
        a, b = (self.held["a"], self.held["b"]) if training else self._new_sides(len(channels))
        self._in_proj(a, b, channels, self.held.get("logits"))
        t = self.held.get("t") or self._new_product()
        bmm_fwd(self, a, b, t, channels, cublas)
        if not training:
            self.plan.free(a, b)
        return t

    def _product_in_pieces(self, cublas: bool) -> Buffer:
        """Computes t for half of the channels at a time, so that a and b together are no larger than t."""
        t, block = self._new_product(), config.ROWS // 2
        step = max(1, self.hidden // (2 * block)) * block
        for first in range(0, self.hidden, step):
            channels = range(first, min(first + step, self.hidden))
            a, b = self._new_sides(len(channels))
            self._in_proj(a, b, channels, None)
            bmm_fwd(self, a, b, t, channels, cublas)
            self.plan.free(a, b)
        return t

    def _out_proj_in_bands(self, t: Buffer, out: Buffer) -> None:
        """Computes the gate's logits and the result for a quarter of the pairs at a time."""
        step = round_up(self.area // 4, config.PITCH_STEP**2)
        logits = self.plan.empty([self.batch * self.config.gate_width * step], self.product_dtype)
        for first in range(0, self.area, step):
            band = Band(first, min(step, self.area - first))
            self._in_proj(None, None, range(0), logits, band)
            self._out_proj(t, logits, out, band)
        self.plan.free(logits)

    def _out_proj(self, t: Buffer, logits: Buffer | Pairs | None, out: Buffer, band: Band | None = None) -> None:
        """Writes the result, or a `band` of it."""
        keep, by_channel = self.keep()
        x, residual = self.x if self.config.gate_from == "recomputed" else None, self.pairs("residual", self.dim)
        args = (t, self.out_eps, x, self.eps, logits, keep, residual, self.held["weights"], self.held["table"], out)
        sizes = (self.n, self.pitch, self.area)
        if not band and (groups := hopper.groups(self, self.x)):
            from fusepass.kernels.trimul.hopper.out_proj import fusepass_trimul_out_fwd_sm90

            tiles, options = self.tiles(hopper.WARPGROUP_TOKENS), {"maxnreg": 248, "launch_pdl": True}
            grid, constants = (min(tiles, 2 // groups * self.plan.processors),), (groups, by_channel, self.config)
            self.plan.launch(fusepass_trimul_out_fwd_sm90, grid, *args, tiles, *sizes, *constants, **options)
            return
        tiles = self.tiles(self.config.out_tokens, band.places if band else None)
        registers = config.out_registers(self.config) if self.spec.gate == "first" else None
        self.launch_tiles(fusepass_trimul_out_fwd, tiles, registers, *args, *sizes, band, by_channel)

    def _fall_back(self, t: Buffer | None, logits: Buffer | Pairs | None, out: Buffer) -> None:
        """Overwrites `out` if a range check asks for it. `t` and `logits` are the given or the saved ones."""
        if not self.config.scaled:
            return
        keep, by_channel = self.keep()
        pitch, early = round_up(self.n, config.PITCH_STEP), self.plan.hopper
        workspace = self.plan.empty([fallback.workspace_size(pitch, self.hidden)], torch.float32)
        inputs = (self.x, self.eps, t, self.out_eps, logits, keep, self.pairs("residual", self.dim))
        args = (*inputs, self.held["weights"], self.held["table"], workspace, out)
        sizes = (self.batch, self.n, pitch, fallback.block_edge(pitch), int(self.spec.incoming))
        self.launch_fallback(fallback.fusepass_trimul_fallback_fwd, *args, *sizes, early, by_channel, launch_pdl=early)

    def _mask(self, name: str) -> pack.Mask:
        if name not in self.given:
            return pack.Mask(self.held["table"], 0, 0, 0, present=0)
        mask = self.batched(name, [self.n, self.n])
        return pack.Mask(mask, mask.strides[0], mask.strides[1], mask.strides[2], present=1)

    def _vector(self, name: str) -> tuple[Buffer, int, int]:
        """A vector's data, stride and size, as `pack.Linear` and `pack.Norm` hold them."""
        vector = self.given.get(name)
        return (self.held["table"], 0, 0) if vector is None else (vector, vector.strides[0], vector.shape[0])

    def _linear(self, name: str) -> pack.Linear | None:
        weight = self.given.get(f"{name}_weight")
        if weight is None:
            return None
        return pack.Linear(weight, weight.strides[0], weight.strides[1], *self._vector(f"{name}_bias"))

    def _norm(self, name: str) -> pack.Norm:
        return pack.Norm(*self._vector(f"{name}_weight"), *self._vector(f"{name}_bias"))
