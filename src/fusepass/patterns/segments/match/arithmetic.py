"""Reads (x · scale + addend) + shift from all of a site's pieces in step, with every rounding that eager does."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusepass._torch.precision import FLOATS
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.indices import Axis
from fusepass.graph.match.norm import Norm, narrowest, read_norm
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Refusal, found, require, require_float
from fusepass.graph.trace.ir import Op, Size, Value
from fusepass.kernels.segments.spec import MOST_SEGMENTS, WIDEST_NORM
from fusepass.patterns.segments.match.segments import Candidate, Slice, Update, slice_of
from fusepass.patterns.segments.match.tables import Lookup, lookup, rounding

Pieces = list[Term]  # the same step in each piece
_UNLIKE = "the segments are not all computed alike"
_ARGUMENTS = {"mul": ("self", "other"), "add": ("self", "other"), "addcmul": ("self", "tensor1", "tensor2")}


class Reach(enum.IntEnum):
    """How much of what lies before the arithmetic a match takes in."""

    NEAREST = 0
    CASTS = 1  # and copies, and the additions of one
    NORM = 2


@dataclass(frozen=True)
class Rows:
    """x or the addend: a tensor with a row for each of the result's."""

    term: Term  # the whole tensor
    steps: str = ""
    updated: bool = False  # it is the tensor that is being written
    norm: Norm | None = None
    skipped: Sequence[Op] = ()  # the copy and the norm before it, which the op makes needless


@dataclass
class Formula:
    """What a site computes."""

    root: Term
    x: Rows = field(init=False)
    scale: Pieces = field(init=False)
    addend: Rows | None = None
    shift: Pieces | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # of the `Spec`
    ops: list[Op] = field(default_factory=list)
    also_read: list[Term] = field(default_factory=list)
    chooser: Lookup | None = None  # the scale's, if no bounds choose
    bounds: list[tuple[Size, Size]] = field(default_factory=list)
    rows: Axis = ()  # of x, if bounds choose

    @property
    def sides(self) -> dict[str, Rows]:
        return {name: rows for name, rows in (("x", self.x), ("addend", self.addend)) if rows}

    @property
    def updated(self) -> tuple[str, ...]:
        return tuple(name for name, rows in self.sides.items() if rows.updated)


class Reader:
    """Walks back from each piece's result, and refuses where the pieces differ."""

    def __init__(self, candidate: Candidate, reach: Reach) -> None:
        require(len(candidate.pieces) <= MOST_SEGMENTS, f"it has over {MOST_SEGMENTS} segments")
        self.candidate, self.reach = candidate, reach
        self.root = root = Term.of(candidate.root)
        self.formula, self.channels = Formula(root), root.axes[-1]
        self.updates: Sequence[Update | None] = candidate.updates or [None] * len(candidate.pieces)
        self.pieces, self.own_rows = [], []
        for value in candidate.pieces:
            axes = list(root.axes)
            if candidate.dim:
                axes[candidate.dim] = root.sizes.new_axis(value.shape[candidate.dim])
                self.own_rows.append(set(axes[candidate.dim]))
            self.pieces.append(root if value is root.value else root.labelled(value, axes))
        if candidate.dim and candidate.updates:
            self.formula.bounds = [update.rows.bounds(candidate.dim) for update in candidate.updates]
            self.formula.rows = root.axes[candidate.dim]

    def read(self) -> Formula:
        """The formula. The scale is read first, since a shift is only one if its row is chosen in the same way."""
        formula = self.formula
        sums: list[tuple[str, Pieces]] = []  # what is added, and the steps after that
        name, steps, arguments = self._operation(self.pieces)
        while name == "add":
            products = [side for side in arguments if self._is_product(side, 1 - len(sums))]
            require(products and len(sums) < 2, "the sum is not of a scaled tensor and a shift or a residual")
            bare = list(filter(self._is_product, products))
            require(len(bare) < 2, "both sides of the sum are scaled, as in a rotary embedding")
            inner = (bare or products)[0]
            sums.insert(0, (steps, next(side for side in arguments if side is not inner)))
            name, steps, arguments = self._operation(inner)
        if name == "addcmul":
            formula.settings["fused"] = True
            sums.insert(0, (steps, arguments[0]))
        else:
            formula.settings["product_steps"] = steps
        x, formula.scale = found(self._factors(arguments), "the product is not of rows and a vector for each segment")
        formula.chooser = None if self.candidate.dim else lookup(formula.scale[0], self.channels)
        formula.x = self._rows(x, may_be_normed=True)
        for at, (steps, other) in enumerate(sums):
            if at == len(sums) - 1 and self._is_vector(other) and not self._is_target(other):
                formula.shift, formula.settings["last_steps"] = other, steps
            else:
                require(at == 0, "more is added to the product than a residual and then a shift")
                formula.addend, formula.settings["sum_steps"] = self._rows(other, may_be_normed=False), steps
        return formula

    def _settled(self, term: Term, update: Update | None) -> tuple[str, Term]:
        """The term before any casts, copies and earlier writes of its segment, and the steps that those make."""
        steps = ""
        while True:
            value, op = term.value, term.op
            if update and value.storage is self.root.value.storage and value.writes_seen > update.first:
                written = value.storage.writes[value.writes_seen - 1].outputs[0]
                if value is not written:
                    require(
                        slice_of(value).is_at(update.rows), "a segment reads other rows of the tensor that it writes"
                    )
                    term = term.labelled(written, term.axes)
                    continue
            if op.name not in ("copy", "_to_copy", "clone"):
                return steps, term
            source: Value = op.args.get("src", op.inputs[0])
            if source.dtype not in FLOATS or source.device != value.device:
                return steps, term
            steps, term = rounding(source.dtype, value.dtype) + steps, term.operand(source)

    def _settle(self, pieces: Pieces) -> tuple[str, Pieces]:
        steps, terms = zip(*map(self._settled, pieces, self.updates), strict=True)
        require(len(set(steps)) == 1, _UNLIKE)
        return steps[0], list(terms)

    def _arguments(self, pieces: Pieces) -> list[Pieces] | None:
        """The arguments of a product or a sum of tensors, if each piece is one."""
        name = pieces[0].op.name
        bound = [term.op.bind(*_ARGUMENTS.get(name, ())) if term.op.name == name else None for term in pieces]
        if name not in _ARGUMENTS or not all(values and all(isinstance(v, Value) for v in values) for values in bound):
            return None
        operands = (map(term.operand, values or ()) for term, values in zip(pieces, bound, strict=True))
        return list(map(list, zip(*operands, strict=True)))

    def _operation(self, pieces: Pieces) -> tuple[str, str, list[Pieces]]:
        """The name of the op that computes the pieces, the steps after it, and its arguments."""
        steps, pieces = self._settle(pieces)
        op = pieces[0].op
        require(len({(term.op.name, term.value.dtype) for term in pieces}) == 1, _UNLIKE)
        arguments = found(self._arguments(pieces), f"`{op.name}` at {op.source} is no plain product or sum of tensors")
        for term in (term for argument in arguments for term in argument):
            require_float(term.value.dtype)
            require(term.value.shape, "an operand has no axes, and whether eager rounds it depends on its device")
        self.formula.ops += [term.op for term in pieces]
        return op.name, rounding(torch.float32, pieces[0].value.dtype) + steps, arguments

    def _is_vector(self, pieces: Pieces) -> bool:
        """Whether the pieces are the same for all the rows of a segment."""
        if not self.candidate.dim:
            chosen = lookup(pieces[0], self.channels)
            return bool(chosen and (not self.formula.chooser or chosen.chooses_like(self.formula.chooser)))
        for term, rows in zip(pieces, self.own_rows, strict=True):
            while term.op.name in ("expand", "_to_copy"):
                term = term.operand(term.op.inputs[0])
            if rows & set(term.indices) or not set(self.channels) <= {digit for axis in term.axes for digit in axis}:
                return False
        return True

    def _factors(self, arguments: list[Pieces]) -> tuple[Pieces, Pieces] | None:
        """x and the scale. Where every segment has one row, either could be a vector, and the slice is x."""
        a, b = arguments[-2:]
        if self.candidate.dim and slice_of(a[0].value).dim != self.candidate.dim == slice_of(b[0].value).dim:
            a, b = b, a
        return (a, b) if self._is_vector(b) else (b, a) if self._is_vector(a) else None

    def _is_product(self, pieces: Pieces, sums: int = 0) -> bool:
        """Whether the pieces are rows times a vector, behind at most so many sums."""
        if self._is_target(pieces):
            return False
        pieces = [term for _, term in map(self._settled, pieces, self.updates)]
        arguments, name = self._arguments(pieces), pieces[0].op.name
        if arguments is None or (name != "mul" and sums < 1):
            return False
        if name == "add":
            return any(self._is_product(side, sums - 1) for side in arguments)
        return self._factors(arguments) is not None

    def _is_target(self, pieces: Pieces) -> bool:
        """Whether each piece is its segment as it was before its first write."""
        return all(
            update and term.value.writes_seen == update.first and term.value.storage is update.rows.base.storage
            and (slice_of(term.value) if self.candidate.dim else Slice([term.value])).is_at(update.rows)
            for term, update in zip(pieces, self.updates, strict=True)
        )  # fmt: skip

    def _rows(self, pieces: Pieces, may_be_normed: bool) -> Rows:
        """Reads the pieces as the slices of x or of the addend."""
        steps, norm = "", None
        if self.candidate.dim and not self._is_target(pieces):
            steps, pieces = self._settle(pieces)
        if self._is_target(pieces):
            require(not steps, "the rows are rounded before they are updated")
            return Rows(self.root.labelled(self.candidate.before, self.root.axes), updated=True)
        if not self.candidate.dim:
            return Rows(pieces[0])
        if may_be_normed and self.reach >= Reach.NORM and (normed := self._norm_of_slices(pieces)):
            steps = rounding(torch.float32, pieces[0].value.dtype) + steps
            norm, pieces = normed
        return Rows(self._base(pieces, self.candidate.dim), steps, norm=norm, skipped=norm.ops if norm else ())

    def _norm_of_slices(self, pieces: Pieces) -> tuple[Norm, Pieces] | None:
        """The norm and its inputs, if each slice is normalised by itself, and all alike."""
        norms = [
            norm for term in pieces if len(slice_of(term.value).path) == 1 and (norm := _read_norm(term, self.channels))
        ]
        if len(norms) < len(pieces) or not all(map(norms[0].is_like, norms)):
            return None
        reads = [term for norm in norms for term in (*norm.also_read, norm.weight, norm.bias) if term]
        whole = replace(norms[0], ops=[op for norm in norms for op in norm.ops], also_read=reads)
        return whole, [norm.input for norm in norms]

    def _base(self, pieces: Pieces, dim: int) -> Term:
        """The tensor of which each piece is its segment's rows."""
        formula, sizes, slices = self.formula, self.root.sizes, [slice_of(term.value) for term in pieces]
        base = slices[0].base
        for term, one in zip(pieces, slices, strict=True):
            if one.dim not in (dim, None) or len(one.base.shape) < -dim or not same(one.base, base):
                raise Refusal("the segments do not read slices of one tensor")
            require(term.axes[-1] == self.channels or not term.axes[-1], "a segment's rows are transposed")
        if not formula.bounds:
            formula.bounds, formula.rows = [one.bounds(dim) for one in slices], sizes.new_axis(base.shape[dim])
        theirs = (number for one in slices for number in one.bounds(dim))
        aligned = all(map(sizes.equal, theirs, (number for pair in formula.bounds for number in pair)))
        length = formula.rows[0].size if formula.rows else 1
        require(aligned and sizes.equal(base.shape[dim], length), "a segment reads other rows than it writes")
        terms = []
        for term, one in zip(pieces, slices, strict=True):
            axes = list(term.axes)
            axes[dim] = formula.rows
            for value in one.path[1:]:
                term = term.labelled(value, axes)
            terms.append(replace(term, axes=tuple(axes)))
        formula.also_read += terms[1:]
        return terms[0]


def read_sources(formula: Formula, reach: Reach) -> dict[str, Rows]:
    """x and any addend, from as far back as the match is to reach."""
    normed, channels = "x" if reach == Reach.NORM and len(formula.updated) < 2 else None, formula.root.axes[-1]
    return {
        name: rows if rows.norm or reach == Reach.NEAREST else _from_its_source(rows, channels, name == normed)
        for name, rows in formula.sides.items()
    }


def _from_its_source(rows: Rows, channels: Axis, may_be_normed: bool) -> Rows:
    """x or the addend from before a copy that the loop works on, a norm of the whole tensor, and widening casts."""
    term, skipped = rows.term, []
    if rows.updated and term.op.name in ("clone", "_to_copy"):
        before = term.before_move() if term.op.name == "clone" else narrowest(term)
        if before and before is not term:
            term, skipped = before, [term.op]
    if may_be_normed and (norm := _read_norm(term, channels)):
        steps = rounding(torch.float32, term.value.dtype) + rows.steps
        return Rows(norm.input, steps, rows.updated, norm, [*skipped, *norm.ops])
    return replace(rows, term=narrowest(term), skipped=skipped)


def _read_norm(term: Term, channels: Axis) -> Norm | None:
    """The term as a norm, if a row fits in registers."""
    norm = read_norm(term, channels)
    return norm if norm and term.sizes.at_most(term.value.shape[-1], WIDEST_NORM) else None
