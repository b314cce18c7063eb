"""From the weights that multiply V back to the scores: dropout, the softmax, its shift, and a sink column."""

from dataclasses import dataclass

from fusepass.graph.match.indices import Axis, Window, atoms, extent, indices
from fusepass.graph.match.queries import dropout
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Refusal, require
from fusepass.graph.trace.ir import Op, Value


@dataclass(frozen=True)
class Weights:
    """dropout(softmax(scores, sinks))."""

    softmax: Op
    scores: Term
    sinks: Term | None
    dropout: float


def read_weights(term: Term, keys: Axis) -> Weights:
    """Reads `term` as attention weights over the `keys`."""
    term, rate = dropout(term) or (term, 0.0)
    term = term.core()
    logits, dim = _before_softmax(term)
    axis = atoms(logits.axes[dim])
    require(set(indices(axis)) == set(indices(keys)), "the softmax is not over the keys that the second product sums")
    logits = _before_shift(logits, axis)
    if set(atoms(axis)) == set(atoms(keys)):
        return Weights(term.op, logits, None, rate)
    return Weights(term.op, *_without_sinks(logits.core(), atoms(axis)), rate)


def _before_softmax(term: Term) -> tuple[Term, int]:
    """The input of a softmax and its axis. It may be written out, or be exp(log_softmax)."""
    op = term.op
    if op.name == "exp" and (inner := term.operand(op.inputs[0]).core()).op.name == "_log_softmax":
        return inner.operand(inner.op.args["self"]), inner.op.args["dim"]
    if op.name == "_softmax":
        return term.operand(op.args["self"]), op.args["dim"]
    if op.name == "div" and (bound := op.bind("self", "other")) and isinstance(bound[1], Value):
        powers = term.operand(bound[0]).core()
        for dim, axis in enumerate(powers.axes if powers.op.name == "exp" else ()):
            if axis and _reduces(term.operand(bound[1]), ("sum",), powers, axis):
                return powers.operand(powers.op.inputs[0]), dim
    raise Refusal(f"the weights are changed between the softmax and the second product, at {op.source}")


def _before_shift(term: Term, axis: Axis) -> Term:
    """The scores before each row's maximum was subtracted, which changes nothing."""
    core = term.core()
    bound = core.op.bind("self", "other") if core.op.name == "sub" else None
    if bound is None or not isinstance(bound[1], Value):
        return term
    scores, shift = map(core.operand, bound)
    shift = shift.core()
    while shift.op.name == "detach":
        shift = shift.operand(shift.op.inputs[0]).core()
    return scores if _reduces(shift, ("amax", "max"), scores, axis, through_detach=True) else term


def _reduces(term: Term, names: tuple[str, ...], source: Term, axis: Axis, through_detach: bool = False) -> bool:
    """Whether `term` is the named reduction of `source` along `axis`."""
    term = term.core()
    op = term.op
    dims = op.args.get("dim")
    dims = [dims] if isinstance(dims, int) else dims
    if op.name not in names or term.value is not op.outputs[0] or not dims or len(dims) != 1:
        return False
    value, axes = op.args["self"], list(term.axes)
    dim = dims[0] % len(value.shape)
    axes[dim : dim + op.args["keepdim"]] = [axis]
    if not term.sizes.equal(value.shape[dim], extent(axis)):
        return False
    reduced, source = term.labelled(value, axes).core(), source.core()
    while through_detach and reduced.op.name == "detach":
        reduced = reduced.operand(reduced.op.inputs[0]).core()
    return reduced.value is source.value and list(map(atoms, reduced.axes)) == list(map(atoms, source.axes))


def _without_sinks(term: Term, axis: Axis) -> tuple[Term, Term]:
    """The scores and the sinks, where the softmax was over one more column, which is then sliced off."""
    reason = "the softmax is over more than the keys and one sink column"
    op, sizes, window = term.op, term.sizes, axis[0]
    if op.name != "cat" or len(op.args["tensors"]) != 2 or len(axis) != 1 or not isinstance(window, Window):
        raise Refusal(reason)
    dim, start = op.args["dim"], sizes.fixed(window.start)
    require(atoms(term.axes[dim]) == axis and start in (0, 1) and sizes.equal(window.step, 1), reason)
    scores, sinks = op.args["tensors"][:: -1 if start else 1]
    require(len(scores.shape) == len(sinks.shape) and sizes.equal(sinks.shape[dim], 1), reason)
    require(sizes.equal(scores.shape[dim], extent(window.inner)), reason)
    axes = list(term.axes)
    axes[dim] = window.inner
    joined = term.labelled(scores, axes)
    axes[dim] = ()
    return joined, term.labelled(sinks, axes)
