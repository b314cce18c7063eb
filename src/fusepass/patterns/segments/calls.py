"""The fusion: the op's form and arguments, and whether it makes a new tensor or writes in place."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Fusion, Operand, example
from fusepass.graph.match.indices import Axis, extent, indices
from fusepass.graph.match.layout import memory_order
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import require
from fusepass.kernels.segments.spec import ROUNDINGS, Operands, Spec
from fusepass.ops import _segments as ops
from fusepass.patterns.segments.formula import Formula, Reach
from fusepass.patterns.segments.gaps import gap_settings, initial_content
from fusepass.patterns.segments.norm import Norm
from fusepass.patterns.segments.operands import Source, read_sources, read_vectors, result_axes
from fusepass.patterns.segments.places import Place
from fusepass.patterns.segments.vectors import Vectors


class Delivery(enum.Enum):
    """How the result gets into the tensor that a loop writes."""

    CHEAPEST = enum.auto()  # a new tensor may take that one's place
    IN_PLACE = enum.auto()  # as COPIED, if it needs gradients
    COPIED = enum.auto()  # by `copy_`, which inductor drops unless the tensor is a view or an input


def fusion(place: Place, formula: Formula, reach: Reach, delivery: Delivery) -> Fusion:
    root, updated, training = formula.root, formula.updated, formula.root.value.requires_grad
    sources, in_place = read_sources(formula, reach), delivery != Delivery.CHEAPEST
    if place.groups:
        saves_a_pass = any(sources[name].skipped for name in updated) or initial_content(place, formula)
        in_place |= root.value.storage.external or not (training or saves_a_pass)
    if in_place:
        sources |= {name: Source(formula.sides[name].term) for name in updated}
    vectors, table_rows = read_vectors(formula, reach)
    rounds_twice = formula.addend or formula.shift or place.groups or place.dim or vectors[0].steps
    require(rounds_twice, "no shift or residual follows the product, so inductor rounds it as eager does")
    (axes, inner), norm = result_axes(place, formula, vectors), sources["x"].norm
    segments, frame = zip(formula.bounds, table_rows, strict=True), extent(inner)
    settings = _settings(formula, sources, vectors)
    settings["order"] = tuple(memory_order(root, axes))
    into = in_place and not training and delivery != Delivery.COPIED
    settings |= {"gaps": "target", "updated": updated} if into else gap_settings(place, formula)
    read = {name: source for name, source in sources.items() if not (in_place and name in updated)}
    spec = Spec(root.value.dtype, **settings, overwritten=in_place and "x" in updated)
    return Fusion(
        root=root,
        axes=axes,
        function=partial(_call, spec=spec, updated=updated, into=into),
        operands={
            "tensors": list(_operands(formula, read, vectors, axes, inner)),
            "target": Operand(root.labelled(place.before, root.axes), axes, written=True) if in_place else None,
            "bounds": [number for (a, b), row in segments for number in (a * frame, b * frame, row)],
        },
        dtype=_working_dtype(formula, norm, settings),
        replaces=[*formula.ops, *place.writes, *(op for source in sources.values() for op in source.skipped)],
        deduced=[*formula.also_read, *(t for one in vectors for t in one.also_read), *(norm.also_read if norm else ())],
        writes=place.writes,
        detail=_detail(formula, norm, "in place" if into else "copied back" if in_place else ""),
    )


def _settings(formula: Formula, sources: dict[str, Source], vectors: Sequence[Vectors]) -> dict[str, Any]:
    """The spec's fields about the arithmetic."""
    settings = formula.settings | {f"{name}_steps": source.steps for name, source in sources.items()}
    settings |= {"choice": formula.chooser.choice if formula.chooser else "bounds", "addend": bool(formula.addend)}
    for name, one in zip(("scale", "shift"), vectors, strict=False):
        settings |= {f"{name}s": len(one.tables), f"{name}_steps": one.steps}
    if norm := sources["x"].norm:
        settings |= {"norm": norm.kind, "eps": norm.eps, "weight": bool(norm.weight), "bias": bool(norm.bias)}
    return settings


def _operands(
    formula: Formula, read: dict[str, Source], vectors: Sequence[Vectors], axes: list[Axis], inner: Axis
) -> Operands:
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
    """The first that is not fp32, of the result's, the arithmetic's and the roundings'."""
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


def _call(arguments: dict[str, Any], spec: Spec, updated: tuple[str, ...], into: bool) -> Any:
    operands, target, bounds = Operands(*arguments["tensors"]), arguments["target"], arguments["bounds"]
    full = target if operands.x is None else operands.x
    if operands.addend is not None and not same(example(operands.addend).shape, example(full).shape):
        operands = operands._replace(addend=operands.addend.expand_as(full))
    if target is None:
        return ops.call(operands, spec, bounds)
    if into:
        return ops.call_into(operands, target, spec, bounds)
    operands = operands._replace(**dict.fromkeys(updated, target))
    return target.copy_(ops.call(operands, spec, bounds))
