"""Slices of rows, and the runs of writes into them that a loop over segments leaves in the trace."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusepass.graph.match.equivalence import same, same_tensor
from fusepass.graph.match.terms import SPLITS
from fusepass.graph.trace.ir import Op, Size, Storage, Value, call_name
from fusepass.kernels.segments.spec import MOST_SEGMENTS

_TO_THE_END = 2**62


@dataclass(frozen=True)
class Cut:
    """`base[start:stop]` along `dim`, which counts from the end. With no `dim`, it is the whole base."""

    path: Sequence[Value]  # from the slice back to its base
    dim: int | None = None
    start: Size = 0
    end: Size | None = None

    @property
    def base(self) -> Value:
        return self.path[-1]

    def bounds(self, dim: int) -> tuple[Size, Size]:
        """As the model wrote them, so they may be negative or past the end."""
        return self.start, self.base.shape[dim] if self.end is None else self.end

    def is_at(self, other: Cut) -> bool:
        """Whether a write to one is a write to the other."""
        here = self.dim == other.dim and same((self.start, self.end), (other.start, other.end))
        return (here or (self._is_whole and other._is_whole)) and same_tensor(self.base, other.base)

    @property
    def _is_whole(self) -> bool:
        return self.dim is None or same(self.bounds(self.dim), (0, self.base.shape[self.dim]))


def _end(op: Op) -> Size | None:
    end = op.args["end"]
    return None if isinstance(end, int) and end >= _TO_THE_END else end


def _without_aliases(value: Value) -> list[Value]:
    """Indexing leaves these where a slice takes everything."""
    op = value.op
    whole = op.name == "slice" and _end(op) is None and same((op.args["step"],), (1,))
    is_alias = op.name == "alias" or (whole and (op.args["start"] is None or same(op.args["start"], 0)))
    return [value, *_without_aliases(op.inputs[0])] if is_alias else [value]


def cut(value: Value) -> Cut:
    versions = [value]
    while earlier := versions[-1].earlier:
        versions.append(earlier)
    path = versions[:-1] + _without_aliases(versions[-1])
    view, op = path[-1], path[-1].op
    if op.name == "slice" and same(op.args["step"], 1):
        start, end = 0 if op.args["start"] is None else op.args["start"], _end(op)
    elif op.name in SPLITS:
        start = sum(part.shape[op.args["dim"]] for part in op.outputs[: op.outputs.index(view)])
        end = start + view.shape[op.args["dim"]]
    else:
        return Cut(path if len(path) > len(versions) else [value])
    return Cut(path + _without_aliases(op.inputs[0]), op.args["dim"] % len(view.shape) - len(view.shape), start, end)


@dataclass(frozen=True)
class Group:
    """The writes into one segment."""

    cut: Cut
    writes: Sequence[Op]

    @property
    def first(self) -> int:
        """How many writes to the storage came before."""
        return self.writes[0].outputs[0].writes_seen - 1

    @property
    def signature(self) -> list[str]:
        return list(map(_signature, self.writes))


def _signature(write: Op) -> str:
    source = write.args["src"].op if write.name == "copy" else write
    while source.name == "_to_copy":
        source = source.inputs[0].op
    return f"{write.name} {source.name}"


def _groups(storage: Storage) -> Iterator[Group | None]:
    """None stands for any other write. A loop may meet one slice twice in a row, so a repetition is two groups."""
    found: list[Group | None] = []
    for write in storage.writes:
        place = cut(write.args["self"]) if write.name else None
        assigned = call_name(write.node) in ("setitem", "__setitem__")  # which drops a slice that takes everything
        if place is None or (len(place.path) == 1 and not assigned):
            found.append(None)
        elif found and found[-1] and found[-1].cut.is_at(place):
            found[-1] = Group(found[-1].cut, [*found[-1].writes, write])
        else:
            found.append(Group(place, [write]))
    for group in found:
        if group is None:
            yield None
            continue
        names = group.signature
        period = next(n for n in itertools.count(1) if names[:n] * (len(names) // n) == names)
        for at in range(0, len(names), period):
            yield Group(cut(group.writes[at].args["self"]), group.writes[at : at + period])


def runs(storage: Storage) -> dict[Op, list[Group]]:
    """Consecutive groups that look alike, by their first write. A slice that comes again starts the next loop."""
    found: list[list[Group]] = [[]]
    for group in _groups(storage):
        if group is None or not _continues(found[-1], group):
            found.append([])
        found[-1] += filter(None, [group])
    return {run[0].writes[0]: run for run in found if run}


def _continues(run: list[Group], group: Group) -> bool:
    if not run or len(run) == MOST_SEGMENTS or run[0].signature != group.signature:
        return False
    dims = {other.cut.dim for other in (*run, group)} - {None}
    again = not same(group.cut.start, group.cut.end) and any(other.cut.is_at(group.cut) for other in run)
    return len(dims) <= 1 and not again and same_tensor(run[0].cut.base, group.cut.base)
