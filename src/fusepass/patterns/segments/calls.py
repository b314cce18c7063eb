"""The fusion: which tensors the op reads, and whether it makes a new one or writes in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from fusepass.graph.fusion import Fusion, Operand, example
from fusepass.graph.indices import Axis, extent, indices
from fusepass.graph.ir import Op, Size
from fusepass.graph.layout import memory_order
from fusepass.graph.refusal import found, require
from fusepass.graph.sameness import same
from fusepass.graph.terms import Term
from fusepass.ops import _segments as ops
from fusepass.ops._forms import spelled
from fusepass.patterns.segments.formula import Formula, Reach, Rows
from fusepass.patterns.segments.norm import Norm, narrowest, read_norm
from fusepass.patterns.segments.places import Place
from fusepass.patterns.segments.vectors import Vectors, in_one_table, lookup, rounding, separately
from fusepass.segments_form import Operands

_BLANKS = frozenset({"empty", "empty_like", "new_empty", "empty_strided", "zeros", "zeros_like", "new_zeros"})
_MOST_TABLE_ROWS = 256  # more are positions or tokens. The backward keeps a slot for each


@dataclass
class _Source:
    """A tensor of rows, with the copy or the norm before it that the op makes needless."""

    term: Term
    steps: str
    norm: Norm | None = None
    skipped: list[Op] = field(default_factory=list)


def _source(rows: Rows, formula: Formula, reach: Reach, may_be_normed: bool) -> _Source:
    term, skipped = rows.term, []
    if rows.norm or reach == Reach.NEAREST:
        return _Source(term, rows.steps, rows.norm, list(rows.norm.ops) if rows.norm else [])
    if rows.updated and term.op.name in ("clone", "_to_copy"):
        before = term.before_move() if term.op.name == "clone" else narrowest(term)
        if before and before is not term:
            term, skipped = before, [term.op]
    norm = read_norm(term, formula.root.axes[-1]) if may_be_normed and reach == Reach.NORM else None
    if norm is None:
        return _Source(narrowest(term), rows.steps, None, skipped)
    return _Source(norm.input, rounding(torch.float32, term.value.dtype) + rows.steps, norm, [*skipped, *norm.ops])


def _vectors(formula: Formula, reach: Reach) -> tuple[list[Vectors], Sequence[Size]]:
    """The scale and any shift, and each segment's table row."""
    given, deep, sizes = [formula.scale, *filter(None, [formula.shift])], reach > Reach.NEAREST, formula.root.sizes
    if chooser := formula.chooser:
        few = sizes.at_most(extent(chooser.axis), _MOST_TABLE_ROWS)
        require(few, f"the table has over {_MOST_TABLE_ROWS} rows, so it is no table of segments")
        others = [found(lookup(pieces[0], formula.root.axes[-1]), "the shift is not gathered") for pieces in given[1:]]
        formula.also_read += [other.index for other in others]
        return [one.vectors(deep) for one in (chooser, *others)], ()
    tables = [in_one_table(pieces) if deep else None for pieces in given]
    chosen = [(list(table.rows), extent(table.axis)) for table in tables if table and table.rows]
    agree = all(tables) and all(same(one, chosen[0]) for one in chosen)
    if agree and not (
        chosen and formula.root.value.requires_grad and not sizes.at_most(chosen[0][1], _MOST_TABLE_ROWS)
    ):
        return list(filter(None, tables)), chosen[0][0] if chosen else [0] * len(formula.scale)
    shared = [table if table and not table.rows else None for table in tables]
    return [one or separately(pieces, deep) for one, pieces in zip(shared, given, strict=True)], range(
        len(formula.scale)
    )


def _axes(place: Place, formula: Formula, vectors: list[Vectors]) -> list[Axis]:
    """The root's batch, rows and channels. No table varies along the rows."""
    *tokens, channels = formula.root.axes
    if formula.chooser is None:
        rows = [len(tokens) + 1 + found(place.dim, "it has no axis of rows")]
    else:
        index = set(formula.chooser.index.indices)
        tables = {i for one in vectors for table in one.tables for i in table.indices}
        free = [at for at, axis in enumerate(tokens) if not tables & set(indices(axis))]
        chosen = [at for at in free if index & set(indices(tokens[at]))]
        rows = (chosen or free)[-1:] if len(tokens) <= 2 or not chosen else chosen
    batch = tuple(digit for at, axis in enumerate(tokens) if at not in rows for digit in axis)
    axes = [batch, tuple(digit for at in rows for digit in tokens[at]), channels]
    return axes if len(tokens) > len(rows) else axes[1:]


def _tile(formula: Formula, guarded: bool) -> bool:
    """Whether the segments are the rows in order: for any values of the symbols, or else under a guard."""
    starts, stops = zip(*formula.bounds, strict=True) if formula.bounds else ((), ())
    pairs = zip((*starts, extent(formula.rows)), (0, *stops), strict=True)
    equal = formula.root.sizes.equal if guarded else same
    if not formula.bounds:
        return True
    ordered = all(isinstance(a, int) and isinstance(b, int) and a <= b for a, b in formula.bounds)
    if guarded and not ordered:
        ordered = all(formula.root.sizes.at_most(a - b, 0) for a, b in formula.bounds)
    return ordered and all(equal(a, b) for a, b in pairs)


def _for_new_tensor(place: Place, formula: Formula, updated: tuple[str, ...]) -> dict[str, Any]:
    """The form's fields about bounds that do not tile the rows."""
    tiled = {"gaps": "addend" if formula.addend else "zeros"}
    if _tile(formula, guarded=False):
        return tiled
    if not place.groups:
        return {"joined": True}
    if updated:
        return {"gaps": updated[0], "updated": updated}
    if _is_blank(place):
        return {"gaps": "zeros"}
    if name := _copied(place, formula):
        return {"gaps": name}
    require(_tile(formula, guarded=True), "it needs gradients, and the segments leave a part of the output as it was")
    return tiled


def _is_blank(place: Place) -> bool:
    return place.before.op.name in _BLANKS and not place.groups[0].first


def _copied(place: Place, formula: Formula) -> str | None:
    """The operand of which the output starts as a copy."""
    op = place.before.op
    for name, rows in (("x", formula.x), ("addend", formula.addend)) if op.name == "clone" else ():
        if rows and not (rows.steps or rows.norm or place.groups[0].first) and same(rows.term.value, op.inputs[0]):
            return name
    return None


def fusion(place: Place, formula: Formula, reach: Reach, in_place: bool) -> Fusion:
    root, sizes, training = formula.root, formula.root.sizes, formula.root.value.requires_grad
    given = {name: rows for name, rows in (("x", formula.x), ("addend", formula.addend)) if rows}
    updated = tuple(name for name, rows in given.items() if rows.updated)
    sources = {name: _source(rows, formula, reach, name == "x" and len(updated) < 2) for name, rows in given.items()}
    if place.groups:
        saves_a_pass = any(sources[name].skipped for name in updated) or _is_blank(place) or _copied(place, formula)
        in_place |= root.value.storage.external or not (training or saves_a_pass)
    if in_place:
        sources |= {name: _Source(given[name].term, "") for name in updated}
    vectors, table_rows = _vectors(formula, reach)
    single = formula.addend or formula.shift or place.groups or place.dim or "1" in vectors[0].steps
    require(single, "no shift or residual follows the product, so inductor rounds it as eager does")
    axes, norm = _axes(place, formula, vectors), sources["x"].norm
    own_axes = [*axes[:-2], formula.rows, axes[-1]] if place.dim else axes

    def without_needless_batch(term: Term, wanted: list[Axis]) -> Operand:
        batched = len(axes) == 3 and set(indices(axes[0])) & set(term.indices)
        return Operand(term, [axes[0], *wanted] if batched else wanted, broadcasts=True, as_is=True)

    rows = {name: Operand(one.term, own_axes, name == "addend", as_is=True) for name, one in sources.items()}
    tables = [[without_needless_batch(table, [one.axis, axes[-1]]) for table in one.tables] for one in vectors]
    affine = [term and Operand(term, axes[-1:]) for term in ((norm.weight, norm.bias) if norm else (None, None))]
    index = formula.chooser and without_needless_batch(formula.chooser.index, [axes[-2]])
    rows |= dict.fromkeys(updated if in_place else ())  # type: ignore[arg-type]
    settings = formula.settings | {
        "order": tuple(memory_order(root, axes)),
        "choice": formula.chooser.choice if formula.chooser else "bounds",
        "scales": len(tables[0]),
        "scale_steps": vectors[0].steps,
        **{f"{name}_steps": one.steps for name, one in sources.items()},
        **({"addend": True} if formula.addend else {}),
        **({"shifts": len(tables[1]), "shift_steps": vectors[1].steps} if formula.shift else {}),
        **({"norm": norm.kind, "eps": norm.eps, "weight": bool(norm.weight), "bias": bool(norm.bias)} if norm else {}),
    }
    into = in_place and not training
    settings |= {"gaps": "target", "updated": updated} if into else _for_new_tensor(place, formula, updated)
    rounding(torch.float32, root.value.dtype)
    dtypes = [op.outputs[0].dtype for op in (*formula.ops, *(norm.ops if norm else ()))]
    dtypes += [{"b": torch.bfloat16, "h": torch.float16}[step] for step in _all_steps(settings) if step != "1"]
    return Fusion(
        root=root,
        axes=axes,
        function=partial(_call, form=spelled(root.value.dtype, **settings), updated=updated, training=training),
        operands={
            "tensors": [rows["x"], rows.get("addend"), *[*tables, []][:2], *affine, index],
            "target": Operand(root.labelled(place.before, root.axes), axes, written=True) if in_place else None,
            "bounds": [number for pair, row in zip(formula.bounds, table_rows, strict=True) for number in (*pair, row)],
        },
        dtype=next((dtype for dtype in (root.value.dtype, *dtypes) if dtype != torch.float32), torch.float32),
        replaces=[*formula.ops, *place.writes, *(op for one in sources.values() for op in one.skipped)],
        deduced=[*formula.also_read, *(t for one in vectors for t in one.also_read), *(norm.also_read if norm else ())],
        writes=place.writes,
        detail=_detail(formula, norm, in_place),
        differentiable=True,
    )


def _all_steps(settings: dict[str, Any]) -> str:
    return "".join(steps for name, steps in settings.items() if name.endswith("_steps"))


def _detail(formula: Formula, norm: Norm | None, in_place: bool) -> str:
    count = len(formula.bounds)
    parts = [
        "gate" if formula.addend else "modulate",
        f"{count} segment{'s' * (count > 1)}" if count else "gathered",
        *["in place"] * in_place,
        f"with {'RMS' if norm.kind == 'rms' else 'Layer'}Norm, so within tolerance" if norm else "bit-exact",
    ]
    return ", ".join(parts)


def _call(arguments: dict[str, Any], form: str, updated: tuple[str, ...], training: bool) -> Any:
    operands, target, bounds = Operands(*arguments["tensors"]), arguments["target"], arguments["bounds"]
    full = target if operands.x is None else operands.x
    if operands.addend is not None and not same(example(operands.addend).shape, example(full).shape):
        operands = operands._replace(addend=operands.addend.expand_as(full))
    if target is None:
        return ops.call(operands, form, bounds, differentiable=training)
    if not training:
        return ops.call_into(operands, target, form, bounds)
    source = target.clone() if "x" in updated else target  # the backward reads x
    return target.copy_(
        ops.call(operands._replace(**dict.fromkeys(updated, source)), form, bounds, differentiable=True)
    )
