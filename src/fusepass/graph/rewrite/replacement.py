"""Builds a fusion's replacement as a small graph of its own, and evaluates it on fake tensors."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusepass._torch import autograd, dynamo_graph, fake_tensor, pytree, symbolic
from fusepass.graph.match.fusion import Fusion, Intermediate, Operand, Stage
from fusepass.graph.match.indices import Axis, Digit, Index, Window, atoms, extent, indices
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import require
from fusepass.graph.trace.ir import NumberSource, Op, Size, Trace, Value
from fusepass.graph.trace.sharding import is_distributed

_PREPARATIONS = ("reshape", "squeeze", "unsqueeze", "permute", "contiguous", "to")

Snapshot = Callable[[Any], Any]  # copies a tensor, by an op that inductor neither drops nor repeats


def _blank(value: Value) -> torch.Tensor:
    """An empty fake tensor with the value's layout."""
    return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=value.device)


def _view_key(have: Sequence[Axis], want: Sequence[Axis]) -> Any:
    """A key for the view from one labelling to another, which is the same under other names for the indices."""
    held = indices(digit for axis in have for digit in axis)
    names: dict[Digit, Any] = {index: (place, symbolic.expression(index.size)) for place, index in enumerate(held)}
    given = tuple(tuple(names.get(digit, digit) for digit in atoms(axis)) for axis in have)
    return given, tuple(tuple(names[index] for index in indices(axis) if index in names) for axis in want)


class Replacement:
    """The graph that is to take a match's place. Dynamo's graph is not touched until `edit.py` copies this into it.

    The graph has three parts, of which the pattern writes only the second:

        x = input_0.reshape(B, N, H, D).permute(0, 2, 1, 3)     each operand, viewed with the axes that it asks for
        y = fused_op(x, ...)                                    the fusion's `function`
        y.permute(0, 2, 1, 3).reshape(B, N, H * D)              the result, with the root's shape and strides

    It reads a copy of each operand among the `snapshots`, and gives a copy of each result among them. Building it
    raises `Refusal` if an operand cannot be viewed as asked.
    """

    def __init__(self, fusion: Fusion, trace: Trace, snapshots: Mapping[Value, Snapshot]) -> None:
        """It reads a copy of each operand among the `snapshots`, and gives a copy of each result among them."""
        self.graph = fx.Graph()
        self.sources: dict[fx.Node, Value | NumberSource] = {}  # what feeds each placeholder
        self.leaves: list[Term] = []  # what it reads for each operand
        self.target: Term | None = None  # the leaf that it writes
        self.writes_an_input = False  # as it is, and not through a view
        self._fusion, self._trace, self._sizes = fusion, trace, fusion.root.sizes
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._inputs: dict[Any, Any] = {}  # a placeholder's proxy, by its value or its sympy expression
        self._snapshots = snapshots
        self._copies: dict[fx.Node, Any] = {}  # a snapshot's proxy, by its placeholder
        self._views: dict[Any, Any] = {}  # an op can then tell that two of its operands are one tensor
        self._staged: dict[Stage, Any] = {}  # what each stage has given
        result = fusion.function(pytree.tree_map(self._argument, fusion.operands))
        results = zip(result if fusion.beside else [result], fusion.roots, strict=True)
        self.results: list[fx.Node] = [(one if self.target else self._as_root(one, root)).node for one, root in results]

    def evaluate(self, node: fx.Node) -> Any:
        """The fake result of `node`. It is also left on each node, where inductor's passes expect one."""
        for step in self.graph.nodes:
            dynamo_graph.evaluated(step)
        return dynamo_graph.example_value(node)

    def saved_values(self) -> set[Value]:
        """The operands and results that its backward reads, as a run on fake tensors shows."""
        given = {node: value for node, value in self.sources.items() if isinstance(value, Value)}
        results = {node: dynamo_graph.example_value(node) for node in self.sources}
        with torch.inference_mode(False), torch.enable_grad(), autograd.watching_saved_tensors() as saved:
            results |= {node: _blank(value).requires_grad_(value.requires_grad) for node, value in given.items()}
            for node in (node for node in self.graph.nodes if node not in self.sources):
                results[node] = None if node.target == "copy_" else dynamo_graph.run_node(node, results.__getitem__)
            storages = set(map(fake_tensor.storage_key, saved))
        if not self.target:
            given |= {node: root.value for node, root in zip(self.results, self._fusion.roots, strict=True)}
        return {value for node, value in given.items() if fake_tensor.storage_key(results[node]) in storages}

    def recipe(self, node: fx.Node) -> Any:
        """A key that is equal, in any replacement, for the same view or copy of a tensor that never changes."""
        if node in self.sources:
            value = self.sources[node]
            constant = isinstance(value, Value) and not (value.storage.writes or value.storage.exposed)
            shareable = constant and not is_distributed(value.handles[0])  # type: ignore[union-attr]
            return (value, self._fusion.root.op.grad_enabled) if shareable else None
        prepares = node.target in _PREPARATIONS or getattr(node.target, "is_preparation", False)
        if not prepares or len(node.all_input_nodes) != 1 or node in self.results:
            return None
        if node.target == "to" and self._fusion.root.op.grad_enabled and self._is_learned(node):
            return None  # the sites' gradients would be summed before the cast back, in half precision
        source = self.recipe(node.all_input_nodes[0])
        return source and (source, node.target, str(node.args[1:]), str(node.kwargs))

    def _is_learned(self, node: fx.Node) -> bool:
        """Whether a node is computed from an operand that needs a gradient."""
        source = self.sources.get(node)
        return source.requires_grad if isinstance(source, Value) else any(map(self._is_learned, node.all_input_nodes))

    def _input(self, key: Any, source: Value | NumberSource, example: Any) -> Any:
        """The placeholder for a tensor or a number of Dynamo's graph, which is added on first use."""
        if key not in self._inputs:
            node = self.graph.placeholder(f"input_{len(self.sources)}")
            dynamo_graph.set_example_value(node, example)
            self.sources[node], self._inputs[key] = source, fx.Proxy(node, self._tracer)
        return self._inputs[key]

    def _number(self, number: Size) -> Any:
        """A number as the graph can use it. A symbolic one that earlier nodes cannot give is fixed at its value."""
        if not isinstance(number, torch.SymInt | torch.SymFloat):
            return number
        computed = self._computed(symbolic.expression(number))
        return self._sizes.fixed(number) if computed is None else computed

    def _computed(self, expression: Any) -> Any:
        """Computes a sympy expression from the numbers and sizes of earlier nodes. None if they do not suffice."""
        if expression.is_Integer:
            return int(expression)
        source, position = self._trace.numbers.get(expression), self._trace.position
        compound = expression.is_Add or expression.is_Mul  # so no replaced op need be kept for its shape
        end = min(position[op.node] for op in (self._fusion.root.op, *(self._fusion.replaces if compound else ())))
        if source is not None and position[source.node] < end:
            example = dynamo_graph.example_value(source.node)
            return self._input(expression, source, example if source.axis is None else example.shape[source.axis])
        parts = [self._computed(part) for part in expression.args] if compound else [None]
        if any(part is None for part in parts):
            return None
        return functools.reduce(operator.add if expression.is_Add else operator.mul, parts)

    def _is_at_hand(self, term: Term) -> bool:
        """Whether reading it at the root, instead of the view or copy that the model made, is surely the same."""
        root, reader = self._fusion.root.op, term.via and term.via.op
        if reader and (reader.grad_enabled != root.grad_enabled or self._trace.opaque_between(reader, root)):
            return False
        return not self.overwrite(term.value)

    def overwrite(self, value: Value) -> Op | None:
        """The first write that changes an operand while it is needed. Its own copy back matters only to a backward."""
        root = self._fusion.root.value
        write = self._trace.overwrite(value, root)
        return None if write is root.op and self._fusion.copies_back and not root.requires_grad else write

    def _argument(self, arg: Any) -> Any:
        """What the fusion's function gets for one of its operands: a number, or a tensor with the wanted axes."""
        if isinstance(arg, Intermediate):
            return self._intermediate(arg)
        if not isinstance(arg, Operand):
            return self._number(arg)
        if arg.written or arg.as_is:
            leaf = arg.term.leaf(self._fusion.dtype, lambda term: False)
        else:
            leaf = arg.term.leaf(self._fusion.dtype, lambda term: arg.is_filled_by(term) and self._is_at_hand(term))
        require(arg.is_filled_by(leaf), "an operand is broadcast where the kernels need every element")
        leaf = self._needing_no_view(leaf, arg.axes)
        self.leaves.append(leaf)
        value = leaf.value
        require(value.plain, "a tensor is of a subclass or not strided")
        tensor = given = self._input(value, value, _blank(value))
        if value in self._snapshots and not arg.written:
            if given.node not in self._copies:
                self._copies[given.node] = self._snapshots[value](given)
            tensor = self._copies[given.node]
        if value.is_host_scalar and self._fusion.root.value.device != value.device:  # a product passes it by value
            tensor = (tensor * torch.ones_like(tensor, device=self._fusion.root.value.device)).float()
        key = tensor.node, _view_key(leaf.axes, arg.axes)
        if key not in self._views:
            self._views[key] = self._arranged(tensor, leaf.axes, arg.axes)
        tensor = self._views[key]
        self.evaluate(tensor.node)
        if arg.written:
            self.target = leaf
            self.writes_an_input = tensor is given and value.op.node.op == "placeholder"
            views = autograd.share_storage(self.evaluate(tensor.node), self.evaluate(given.node))
            require(views, "the target has no view with those axes")
        return tensor

    def _intermediate(self, arg: Intermediate) -> Any:
        """A stage's result with the wanted axes. The stage is called when it is first read."""
        if arg.stage not in self._staged:
            self._staged[arg.stage] = arg.stage.function(pytree.tree_map(self._argument, arg.stage.operands))
        result = self._staged[arg.stage]
        tensor = self._arranged(result if arg.position is None else result[arg.position], arg.labels, arg.axes)
        self.evaluate(tensor.node)
        return tensor

    def _needing_no_view(self, leaf: Term, want: Sequence[Axis]) -> Term:
        """The tensor of which `leaf` is a view, if that has the wanted axes as it is. Otherwise `leaf`."""
        held = set(leaf.indices)
        wanted = [tuple(index for index in indices(axis) if index in held) for axis in want]
        for term in leaf.history():
            if term.value.storage is not leaf.value.storage or not self._is_at_hand(term) or set(term.indices) != held:
                break
            if term.value.visible and [atoms(axis) for axis in term.axes] == wanted:
                return term
        return leaf

    def _reshaped(self, tensor: Any, old: Sequence[Axis], new: Sequence[Axis]) -> Any:
        """Regroups the same digits into other axes. Axes of size 1 come and go without a symbolic size."""
        if list(old) == list(new):
            return tensor
        if list(filter(None, old)) != list(filter(None, new)):
            return tensor.reshape([self._number(extent(axis)) for axis in new])
        if not all(old):
            tensor = tensor.squeeze([dim for dim, axis in enumerate(old) if not axis])
        for dim, axis in enumerate(new):
            tensor = tensor if axis else tensor.unsqueeze(dim)
        return tensor

    def _arranged(self, tensor: Any, have: Sequence[Axis], want: Sequence[Axis]) -> Any:
        """Slices, permutes and reshapes a tensor labelled `have` into one labelled `want`.

        Indices that it does not have are left out, so it has size 1 where it is broadcast.
        """
        have = [atoms(axis) for axis in have]
        held = indices(digit for axis in have for digit in axis)
        wanted = [tuple(index for index in indices(axis) if index in held) for axis in want]
        order = [index for axis in wanted for index in axis]
        require(set(order) == set(held), "an operand's axes do not line up with the others'")
        if have == wanted:
            return tensor
        tensor, digits = self._one_index_per_axis(tensor, have)
        if digits != order:
            tensor = tensor.permute([digits.index(index) for index in order])
        return self._reshaped(tensor, [(index,) for index in order], wanted)

    def _one_index_per_axis(self, tensor: Any, axes: Sequence[Axis]) -> tuple[Any, list[Digit]]:
        """Splits the axes and takes the slices until each axis is one index. Gives the tensor and those indices."""
        digits = [digit for axis in axes for digit in axis]
        tensor = self._reshaped(tensor, axes, [(digit,) for digit in digits])
        if all(isinstance(digit, Index) for digit in digits):
            return tensor, digits
        for dim, digit in enumerate(digits):
            if isinstance(digit, Window):
                step = self._sizes.fixed(digit.step)
                start, end = map(self._number, (digit.start, digit.start + (extent(digit.inner) - 1) * step + 1))
                tensor = torch.ops.aten.slice.Tensor(tensor, dim, start, end, step)
        return self._one_index_per_axis(tensor, [atoms(d.inner) if isinstance(d, Window) else (d,) for d in digits])

    def _as_root(self, result: Any, term: Term) -> Any:
        """Gives a result the root's axes and memory order, on which later views and the caller may depend."""
        result = self._snapshots[term.value](result) if term.value in self._snapshots else result
        root, result = term.value, self._arranged(result, self._fusion.axes, term.axes)
        if self.has_layout(self.evaluate(result.node), root):
            return result
        order = sorted(range(len(root.shape)), key=lambda dim: -self._sizes.hint(root.strides[dim]))
        return result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])

    def has_layout(self, tensor: torch.Tensor, root: Value) -> bool:
        """Whether a fake result has the root's shape, and its strides as far as they matter."""
        sizes = self._sizes
        if tensor.ndim != len(root.shape) or not all(map(sizes.equal, tensor.shape, root.shape)):
            return False
        if self._fusion.any_strides:
            return True
        strides = zip(root.shape, tensor.stride(), root.strides, strict=True)
        return all(sizes.hint(size) == 1 or sizes.equal(ours, theirs) for size, ours, theirs in strides)
