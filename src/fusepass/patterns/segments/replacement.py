"""Builds the fusion: the op's spec and operands, and whether it makes a new tensor or writes in place."""

import enum
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Context, Fusion, Operand, example
from fusepass.graph.match.indices import Axis, extent, indices
from fusepass.graph.match.layout import memory_order
from fusepass.graph.match.norm import Norm
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import found, require
from fusepass.graph.trace.ir import Size
from fusepass.kernels.segments.spec import ROUNDINGS, Operands, Spec
from fusepass.ops import _segments as ops
from fusepass.ops import _segments_inline as inline
from fusepass.patterns.segments.match.arithmetic import Formula, Reach, Rows, read_sources
from fusepass.patterns.segments.match.segments import Candidate
from fusepass.patterns.segments.match.tables import Vectors, in_one_table, lookup, separately
from fusepass.patterns.segments.profitability import is_better_inline, threshold

_MOST_TABLE_ROWS = 256  # more are positions or tokens. The backward keeps a slot for each
_BLANKS = frozenset({"empty", "empty_like", "new_empty", "empty_strided", "zeros", "zeros_like", "new_zeros"})


class Delivery(enum.Enum):
    """How the result gets into the tensor that a loop writes."""

    CHEAPEST = enum.auto()  # a new tensor may take that one's place
    IN_PLACE = enum.auto()  # as COPIED, if it needs gradients
    COPIED = enum.auto()  # by `copy_`, which inductor drops unless the tensor is a view or an input


def fusion(candidate: Candidate, formula: Formula, reach: Reach, delivery: Delivery, context: Context) -> Fusion:
    """The call of our op that replaces a formula."""
    root, updated, training = formula.root, formula.updated, formula.root.value.requires_grad
    sources, in_place = read_sources(formula, reach), delivery != Delivery.CHEAPEST
    in_place |= bool(candidate.updates) and root.value.storage.external
    vectors, table_rows = _tables(formula, reach)
    needs_kernel = context.force or sources["x"].norm or (in_place and training)
    inlined = not needs_kernel and _has_constant_tiling(formula, table_rows) and is_better_inline(formula, in_place)
    if candidate.updates and not (training or inlined):
        in_place |= not (any(sources[name].skipped for name in updated) or _initial_content(candidate, formula))
    if in_place:
        sources |= {name: Rows(formula.sides[name].term) for name in updated}
    rounds_twice = formula.addend or formula.shift or candidate.updates or candidate.dim or vectors[0].steps
    require(rounds_twice, "no shift or residual follows the product, so inductor rounds it as eager does")
    (axes, inner), norm = _result_axes(candidate, formula, vectors), sources["x"].norm
    segments, frame = zip(formula.bounds, table_rows, strict=True), extent(inner)
    settings = _settings(formula, sources, vectors)
    settings["order"] = tuple(memory_order(root, axes))
    into = in_place and not (training or inlined) and delivery != Delivery.COPIED
    settings |= {"gaps": "target", "updated": updated} if into else _gap_settings(candidate, formula)
    read = {name: source for name, source in sources.items() if not (in_place and name in updated)}
    spec = Spec(root.value.dtype, **settings, overwritten=in_place and "x" in updated)
    return Fusion(
        root=root,
        axes=axes,
        function=partial(_call, call=inline.call if inlined else ops.call, spec=spec, updated=updated, into=into),
        operands={
            "tensors": list(_operands(formula, read, vectors, axes, inner)),
            "target": Operand(root.labelled(candidate.before, root.axes), axes, written=True) if in_place else None,
            "bounds": [number for (a, b), row in segments for number in (a * frame, b * frame, row)],
        },
        dtype=_working_dtype(formula, norm, settings),
        replaces=[*formula.ops, *candidate.writes, *(op for source in sources.values() for op in source.skipped)],
        deduced=[*formula.also_read, *(t for one in vectors for t in one.also_read), *(norm.also_read if norm else ())],
        writes=candidate.writes,
        detail=_detail(formula, norm, "inline" if inlined else "in place" if into else "copied back" * in_place),
        **(threshold(formula) if norm else {}),
    )


def _settings(formula: Formula, sources: dict[str, Rows], vectors: Sequence[Vectors]) -> dict[str, Any]:
    """The spec's fields about the arithmetic."""
    settings = formula.settings | {f"{name}_steps": source.steps for name, source in sources.items()}
    settings |= {"choice": formula.chooser.choice if formula.chooser else "bounds", "addend": bool(formula.addend)}
    for name, one in zip(("scale", "shift"), vectors, strict=False):
        settings |= {f"{name}s": len(one.tables), f"{name}_steps": one.steps}
    if norm := sources["x"].norm:
        settings |= {"norm": norm.kind, "eps": norm.eps, "weight": bool(norm.weight), "bias": bool(norm.bias)}
    return settings


def _operands(
    formula: Formula, read: dict[str, Rows], vectors: Sequence[Vectors], axes: list[Axis], inner: Axis
) -> Operands:
    """The op's tensors, each with the axes in which it is read."""
    *batch, rows, channels = axes

    def without_needless_batch(term: Term, wanted: list[Axis]) -> Operand:
        batched = batch and set(indices(batch[0])) & set(term.indices)
        return Operand(term, [*batch, *wanted] if batched else wanted, broadcasts=True, as_is=True)

    own_axes = [*batch, rows if formula.chooser else formula.rows + inner, channels]
    sides = {name: Operand(source.term, own_axes, name == "addend", as_is=True) for name, source in read.items()}
    scales, *shifts = ([without_needless_batch(t, [one.axis, channels]) for t in one.tables] for one in vectors)
    norm = read["x"].norm if "x" in read else None
    weight, bias = (term and Operand(term, [channels]) for term in ((norm.weight, norm.bias) if norm else (None, None)))
    index = formula.chooser and without_needless_batch(formula.chooser.index, [rows])
    return Operands(sides.get("x"), sides.get("addend"), scales, shifts[0] if shifts else [], weight, bias, index)


def _working_dtype(formula: Formula, norm: Norm | None, settings: dict[str, Any]) -> torch.dtype:
    """The first dtype that is not fp32, of the result's, the arithmetic's and the roundings'."""
    steps = "".join(steps for name, steps in settings.items() if name.endswith("_steps"))
    dtypes = [formula.root.value.dtype, *(op.outputs[0].dtype for op in (*formula.ops, *(norm.ops if norm else ())))]
    dtypes += [dtype for dtype, step in ROUNDINGS.items() if step in steps]
    return next((dtype for dtype in dtypes if dtype != torch.float32), torch.float32)


def _detail(formula: Formula, norm: Norm | None, delivery: str) -> str:
    count = len(formula.bounds)
    parts = [
        "gate" if formula.addend else "modulate",
        f"{count} segment{'s' * (count > 1)}" if count else "gathered",
        delivery,
        f"with {'RMS' if norm.kind == 'rms' else 'Layer'}Norm, so within tolerance" if norm else "bit-exact",
    ]
    return ", ".join(filter(None, parts))


def _call(arguments: dict[str, Any], call: Callable[..., Any], spec: Spec, updated: tuple[str, ...], into: bool) -> Any:
    """Calls the op: for a new tensor, `into` the target, or for a new tensor that is copied to the target."""
    operands, target, bounds = Operands(*arguments["tensors"]), arguments["target"], arguments["bounds"]
    full = target if operands.x is None else operands.x
    if operands.addend is not None and not same(example(operands.addend).shape, example(full).shape):
        operands = operands._replace(addend=operands.addend.expand_as(full))
    if target is None:
        return call(operands, spec, bounds)
    if into:
        return ops.call_into(operands, target, spec, bounds)
    operands = operands._replace(**dict.fromkeys(updated, target))
    return target.copy_(call(operands, spec, bounds))


def _tables(formula: Formula, reach: Reach) -> tuple[list[Vectors], Sequence[Size]]:
    """The tensors of the scale and of any shift, and each segment's table row."""
    given, deep, sizes = [formula.scale, *filter(None, [formula.shift])], reach > Reach.NEAREST, formula.root.sizes
    if chooser := formula.chooser:
        few = sizes.at_most(extent(chooser.axis), _MOST_TABLE_ROWS)
        require(few, f"the table has over {_MOST_TABLE_ROWS} rows, so it is no table of segments")
        others = [found(lookup(pieces[0], formula.root.axes[-1]), "the shift is not gathered") for pieces in given[1:]]
        formula.also_read += [other.index for other in others]
        return [one.vectors(deep) for one in (chooser, *others)], ()
    tables, count = [in_one_table(pieces) if deep else None for pieces in given], len(formula.scale)
    choices = [(list(table.rows), extent(table.axis)) for table in tables if table and table.rows]
    rows, length = choices[0] if choices else ([0] * count, 1)
    agree = all(tables) and all(same(choice, choices[0]) for choice in choices)
    if agree and (not formula.root.value.requires_grad or sizes.at_most(length, _MOST_TABLE_ROWS)):
        return list(filter(None, tables)), rows
    pairs = zip(tables, given, strict=True)
    return [table if table and not table.rows else separately(pieces, deep) for table, pieces in pairs], range(count)


def _result_axes(candidate: Candidate, formula: Formula, vectors: list[Vectors]) -> tuple[list[Axis], Axis]:
    """The root's batch, rows and channels, and the part of the rows that lies within one step of the bounds.

    No table varies along the rows. Segments of frames take in the frames' pixels, so that x needs no copy.
    """
    *tokens, channels = formula.root.axes
    tables = {i for one in vectors for table in one.tables for i in table.indices}
    free = [at for at, axis in enumerate(tokens) if not tables & set(indices(axis))]
    inner: list[int] = []
    if formula.chooser is None:
        sliced = len(tokens) + 1 + found(candidate.dim, "it has no axis of rows")
        later = list(range(sliced + 1, len(tokens)))
        inner = later if sliced and set(later) <= set(free) else []
        rows = [sliced, *inner]
    else:
        index = set(formula.chooser.index.indices)
        chosen = [at for at in free if index & set(indices(tokens[at]))]
        rows = (chosen or free)[-1:] if len(tokens) <= 2 or not chosen else chosen

    def merged(positions: Iterable[int]) -> Axis:
        return tuple(digit for at in positions for digit in tokens[at])

    batch = [at for at in range(len(tokens)) if at not in rows]
    return [*[merged(batch)] * bool(batch), merged(rows), channels], merged(inner)


def _gap_settings(candidate: Candidate, formula: Formula) -> dict[str, Any]:
    """The spec's fields about rows that no segment covers. Only the last resort puts a guard on the bounds."""
    tiled, sizes = {"gaps": "addend" if formula.addend else "zeros"}, formula.root.sizes
    if _has_constant_tiling(formula):
        return tiled
    if not candidate.updates:
        return {"joined": True}
    if formula.updated:
        return {"gaps": formula.updated[0], "updated": formula.updated}
    if content := _initial_content(candidate, formula):
        return {"gaps": content}
    covers = _tiles(formula, sizes.equal, lambda start, stop: sizes.at_most(start - stop, 0))
    require(covers, "the segments leave a part of the output as it was, and the op cannot write it in place")
    return tiled


def _has_constant_tiling(formula: Formula, table_rows: Sequence[Size] = ()) -> bool:
    """Whether any bounds, and these table rows, are plain numbers, and the segments tile the rows."""
    numbers = itertools.chain(table_rows, *formula.bounds)
    return all(isinstance(number, int) for number in numbers) and _tiles(formula, same, operator.le)


def _tiles(formula: Formula, equal: Callable[[Size, Size], bool], ordered: Callable[[Size, Size], bool]) -> bool:
    """Whether the segments cover every row once and in order, by these two comparisons."""
    if not formula.bounds:
        return True
    starts, stops = zip(*formula.bounds, strict=True)
    return all(map(ordered, starts, stops)) and all(map(equal, (*starts, extent(formula.rows)), (0, *stops)))


def _initial_content(candidate: Candidate, formula: Formula) -> str | None:
    """What a tensor that is made for the loop holds: "zeros", or the name of the operand that it copies."""
    op = candidate.before.op
    if candidate.updates[0].first:  # it has been written before
        return None
    is_copy = op.name == "clone" and op.grad_enabled == formula.root.op.grad_enabled
    for name, rows in formula.sides.items() if is_copy else ():
        if not (rows.steps or rows.norm) and same(rows.term.value, op.inputs[0]):
            return name
    return "zeros" if candidate.before.maker.name in _BLANKS else None
