"""The product t: one bmm, several over slices that `cat` joins, or one that is written back over an operand."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusepass.graph.match.equivalence import same, same_axes
from fusepass.graph.match.indices import Axis, Digit, Window, atoms, extent, is_whole
from fusepass.graph.match.queries import contraction, downstream
from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Op, Size, Value


@dataclass(frozen=True)
class Planes:
    """t[batch, rows, columns] = Σ over `summed` of left · right."""

    ops: tuple[Op, ...]
    left: Term
    right: Term
    batch: Axis
    rows: Axis
    columns: Axis
    summed: Axis


def read_planes(term: Term) -> Planes | None:
    term = term.core()
    if term.op.name == "cat":
        return _joined(term)
    if source := _written_back(term):
        return read_planes(source)
    if term.op.name != "bmm" or not (t := contraction(term)):
        return None
    batch, rows, columns = term.axes
    return Planes((t.op,), t.left, t.right, batch, rows, columns, t.summed)


def whole_product(anchor: Op) -> tuple[Value, Planes | None]:
    """The value that holds all of the product of which `anchor` computes a part, or the anchor's own."""
    result = anchor.outputs[0]
    for value in downstream(result, {"cat", "copy", ""}, 2):
        term = Term.of(value)
        if term.core().op is not anchor and (planes := read_planes(term)) and anchor in planes.ops:
            return value, planes
    return result, read_planes(Term.of(result))


def _written_back(term: Term) -> Term | None:
    """What one assignment has filled the whole tensor with. With gradients enabled, it could be one through `.data`."""
    written = term.op.inputs[1] if term.op.rereads and len(term.op.inputs) == 2 else term.value
    if written.op.name != "copy" or written.op.grad_enabled:
        return None
    ours, theirs = ((value.shape, value.strides, value.offset) for value in (term.value, written))
    if not same(ours, theirs) or written.dtype != term.value.dtype:
        return None
    return (term if written is term.value else term.labelled(written, term.axes)).operand(written.op.args["src"])


def _joined(cat: Term) -> Planes | None:
    """Each piece multiplies the same two tensors, sliced where the piece lies in the result."""
    pieces, dim, sizes = cat.op.args["tensors"], cat.op.args["dim"], cat.sizes
    whole, start, joined = cat.axes[dim], 0, None
    if not is_whole(whole) or any(len(piece.shape) != len(cat.axes) for piece in pieces):
        return None
    for piece in pieces:
        axes = list(cat.axes)
        axes[dim] = own = whole if len(pieces) == 1 else sizes.new_axis(piece.shape[dim])
        if sizes.hint(piece.shape[dim]) == 0 or not (part := read_planes(cat.labelled(piece, axes))):
            return None
        widening = _Widening(cat, own, whole, start, part.summed, (joined or part).summed)
        left, right = (
            replace(term, axes=tuple(map(widening, term.axes))) for term in (part.left.core(), part.right.core())
        )
        if joined is None:
            batch, rows, columns = (_replaced(axis, own, whole) for axis in (part.batch, part.rows, part.columns))
            joined = Planes((), left, right, batch, rows, columns, part.summed)
        pairs = (left, joined.left), (right, joined.right)
        if not all(ours.value is first.value and same_axes(ours.axes, first.axes) for ours, first in pairs):
            return None
        joined, start = replace(joined, ops=joined.ops + part.ops), start + piece.shape[dim]
    return joined


def _replaced(axis: Axis, old: Axis, new: Axis) -> Axis:
    """`old` has at most one index, unless it is `new`."""
    if old is new:
        return axis
    return tuple(digit for atom in atoms(axis) for digit in (new if (atom,) == old else (atom,)))


@dataclass(frozen=True)
class _Widening:
    """Relabels an axis of one piece's operand as the whole product would label it."""

    cat: Term
    own: Axis
    whole: Axis
    start: Size
    summed: Axis
    first_summed: Axis

    def __call__(self, axis: Axis) -> Axis:
        return _replaced(
            tuple(digit for atom in atoms(axis) for digit in self._digit(atom)), self.summed, self.first_summed
        )

    def _digit(self, digit: Digit) -> Axis:
        if not isinstance(digit, Window):
            return (digit,)
        pairs = (digit.size, extent(self.whole)), (digit.start, self.start), (digit.step, 1)
        if atoms(digit.inner) == atoms(self.own) and all(self.cat.sizes.equal(*pair) for pair in pairs):
            return self.whole
        return (replace(digit, inner=self(digit.inner)),)
