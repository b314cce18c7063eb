"""One call of a backward op: its tensors, and where the partial sums of each parameter's gradient lie."""

import math
from collections.abc import Sequence

import torch

from fusepass.kernels.mlp import config
from fusepass.kernels.mlp.spec import BackwardSpec
from fusepass.kernels.mlp.tokens import Tokens, as_tokens
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.wgrad import Group, LayerSums, Total, matrix_sums, tile_sums


class BackwardCall:
    """What the portable kernels' launches and Hopper's share. `value`, `keep`, `dx` and `d_value` may be None."""

    def __init__(self, plan: LaunchPlan, buffers: list[Buffer], spec: BackwardSpec, eps: float) -> None:
        self.plan, self.spec, self.eps, self.config = plan, spec, eps, config.Config(spec)
        self.given, self.incoming = dict(zip(spec.given, buffers, strict=False)), buffers[len(spec.given) :]
        self.weights, self.table = self.given["weights"], self.given["table"]
        self.x, self.leading = as_tokens(self.given["x"]), self.given["x"].shape[:-1]
        self.value, self.keep = self._tokens("value", self.config.hidden), self._tokens("keep", spec.out)
        self.count = math.prod(self.leading)
        layouts = config.gradient_layouts(spec, {name: buffer.meta for name, buffer in self.given.items()})
        self.results = {name: plan.empty(*layout) for name, layout in layouts.items()}
        self.dx, self.d_value = (as_tokens(self.results[name]) if name in layouts else None for name in ("x", "value"))
        self.totals: dict[str, Total] = {}
        self.layers = tuple(layer.name for layer in spec.layers)

    def _tokens(self, name: str, width: int) -> Tokens | None:
        return as_tokens(self.given[name], [*self.leading, width]) if name in self.given else None

    def wanted(self, layers: Sequence[str]) -> list[str]:
        """Those parameters of these layers that need a gradient."""
        return [name for layer in layers for name in (f"{layer}_weight", f"{layer}_bias") if name in self.results]

    @property
    def dy_is_d_update(self) -> bool:
        """Whether an mlp's result's gradient is its update's too, as a contiguous matrix in the working dtype."""
        dy = self.incoming[0].meta
        return not self.keep and not self.config.has_scale and dy.dtype == self.spec.working and dy.is_contiguous()

    def new_input(self, tokens: int, width: int) -> Buffer:
        """Allocates a layer's input, for its weight's gradient."""
        return self.plan.empty([tokens, self.config.parts * width], config.operand_dtype(self.spec))

    def new_norm_sums(self, count: int) -> Buffer | None:
        """Allocates so many partial sums for the norm's parameters, if they need a gradient."""
        if not (wanted := self.wanted(["norm"])):
            return None
        sums = self.plan.empty([count, 2, self.config.padded], torch.float32)
        self.totals |= {name: tile_sums(sums, name == "norm_bias", self.spec.dim) for name in wanted}
        return sums

    def new_shares(self, count: int, layers: Sequence[str]) -> Buffer:
        """Allocates so many partial sums for these layers' parameters, as `Config.share_size` describes them."""
        shares, sizes = self.plan.empty([count, self.config.share_size], torch.float32), self.config
        table = sizes.part_size
        starts = {"norm_weight": table, "norm_bias": table + sizes.padded}
        starts |= {"down_weight": sizes.down_at, "down_bias": table + sizes.down_bias_at}
        for layer, row in zip(self.layers, config.first_rows(self.spec), strict=False):
            starts |= {f"{layer}_weight": row * sizes.padded, f"{layer}_bias": table + sizes.biases_at + row}
        for name in self.wanted(layers):
            row_stride = sizes.padded_hidden if name == "down_weight" else sizes.padded
            self.totals[name] = matrix_sums(shares, starts[name], self.results[name].shape, row_stride)
        return shares

    def group(self, layers: Sequence[str], gradients: tuple[Buffer, ...], inputs: Buffer) -> Group:
        return Group(gradients, inputs, any(name.endswith("bias") for name in self.wanted(layers)))

    def note_totals(self, sums: LayerSums, group: int, layers: Sequence[str], first_rows: Sequence[int]) -> None:
        """Records that these layers' partial sums are one group of `sums`, from these rows on."""
        for layer, row in zip(layers, first_rows, strict=False):
            self.totals |= {name: sums.total(row, self.results[name].shape, group) for name in self.wanted([layer])}
