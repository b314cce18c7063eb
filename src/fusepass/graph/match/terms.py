"""Terms: values with labelled axes, and the walk from one back through views and casts to what computed it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from fusepass._torch.precision import FLOATS
from fusepass.graph.match.indices import Axis, Index, Sizes, indices
from fusepass.graph.refusal import Refusal, found, require
from fusepass.graph.trace.ir import Op, Value
from fusepass.graph.trace.sharding import is_distributed

RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"})
SPLITS = frozenset({"split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes"})
_COPIES = frozenset({"alias", "clone", "expand", "_to_copy"})
MOVES = RESHAPES | SPLITS | _COPIES | {"permute", "transpose", "t", "slice", "select", "unbind"}
"""Ops that compute nothing. `detach` is not one of them: fusing across it would change gradients."""


@dataclass(frozen=True, eq=False)
class Term:
    """A value with a label on each axis, like an operand of an einsum. Patterns read the trace through terms.

    A match starts at its result, with `Term.of`, and walks back. Each step labels the earlier value so that equal
    labels mean equal positions. If y = x.transpose(0, 1).half() is labelled [i, j], then `core()` is x labelled [j, i].
    So a pattern compares labels, and need not know how the model spelled its views.
    """

    value: Value
    axes: tuple[Axis, ...]
    sizes: Sizes  # shared by all the terms of one match
    via: Term | None = None  # the term whose op reads this one, on the way from the root

    @staticmethod
    def of(value: Value) -> Term:
        """Starts a match, with a new index on every axis."""
        sizes = Sizes()
        require(all(sizes.hint(size) > 0 for size in value.shape), "the tensors are empty")
        return Term(value, tuple(map(sizes.new_axis, value.shape)), sizes)

    @property
    def op(self) -> Op:
        return self.value.op

    @property
    def indices(self) -> tuple[Index, ...]:
        """All the indices along which it runs."""
        return indices(digit for axis in self.axes for digit in axis)

    def labelled(self, value: Value, axes: Sequence[Axis]) -> Term:
        """The term for an input of this term's op, with the given labels."""
        return Term(value, tuple(axes), self.sizes, self)

    def operand(self, value: Value) -> Term:
        """The term for an input of this term's op that is broadcast to its shape, as by an elementwise op."""
        axes = self.axes[len(self.axes) - len(value.shape) :]
        pairs = zip(axes, value.shape, strict=True)
        return self.labelled(value, [() if self.sizes.equal(size, 1) else axis for axis, size in pairs])

    def history(self) -> Iterator[Term]:
        """This term, then the same elements in each earlier view, copy and dtype."""
        term: Term | None = self
        while term is not None:
            yield term
            term = term.before_move()

    def core(self) -> Term:
        """The same elements, in the value of the op that computed them."""
        *_, last = self.history()
        return last

    def leaf(self, working: torch.dtype, usable: Callable[[Term], bool]) -> Term:
        """The term that a replacement should read for this one: the nearest visible one that no copy lies behind.

        A cast is skipped if it loses nothing, or rounds to the `working` dtype, as the kernels do themselves.
        No copy is skipped for the sake of a term that is not `usable`.
        """
        best, copied = None, True
        for term in self.history():
            if best and not usable(term):
                break
            if term.value.visible and copied:
                best, copied = term, False
            if term.op.name in ("_to_copy", "clone", "expand"):
                source, target = term.op.inputs[0].dtype, term.value.dtype
                harmless = source in (*FLOATS, torch.bool) and target in (torch.float32, working)
                if source != target and not harmless:
                    break
                copied = True
        if best is None and is_distributed(self.op.node):
            raise Refusal(f"with these placements, DTensor moves data between ranks inside `{self.op.node.name}`")
        return found(best, f"an operand exists only inside `{self.op.node.name}`")

    def before_move(self) -> Term | None:
        """The same elements one view, copy or cast earlier, if this is one and its labels can be followed."""
        op, sizes, axes = self.op, self.sizes, list(self.axes)
        if op.name not in MOVES:
            return None
        source = op.inputs[0]
        if source.device != self.value.device or not source.plain:
            return None
        if op.name in _COPIES:
            return self.operand(source)
        if op.name in RESHAPES:
            regrouped = sizes.regroup(axes, source.shape) if source.dtype == self.value.dtype else None
            return None if regrouped is None else self.labelled(source, regrouped)
        rank = len(source.shape)
        if rank == 0:
            return self.labelled(source, ())
        if op.name == "permute":
            order = [dim % rank for dim in op.args["dims"]]
            axes = [axes[order.index(dim)] for dim in range(rank)]
        elif op.name in ("t", "transpose"):
            first, second = op.args.get("dim0", 0), op.args.get("dim1", -1)
            axes[first], axes[second] = axes[second], axes[first]
        else:
            dim, piece = op.args["dim"] % rank, op.outputs.index(self.value)
            if op.name in ("select", "unbind"):
                axes.insert(dim, sizes.window((), source.shape[dim], op.args.get("index", piece)))
            elif op.name == "slice":
                start = 0 if op.args["start"] is None else op.args["start"]
                axes[dim] = sizes.window(axes[dim], source.shape[dim], start, op.args["step"])
            else:
                start = sum(earlier.shape[dim] for earlier in op.outputs[:piece])
                axes[dim] = sizes.window(axes[dim], source.shape[dim], start)
        return self.labelled(source, axes)
