"""Makes the shadow trace: runs Dynamo's graph once on fake tensors, and records the ATen ops behind every node.

There casts are explicit, einsum, matmul and linear are all mm or bmm, and layer_norm, softmax and SDPA are whole.
"""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from fusepass._torch import autograd, dispatcher, distributed, dynamo_graph, fake_tensor, pytree, symbolic
from fusepass._torch.precision import autocast_dtype
from fusepass.graph.trace.effects import reshaped_in_place, written_by, written_in_backward
from fusepass.graph.trace.expansion import UNEVALUATED
from fusepass.graph.trace.ir import NumberSource, Op, Storage, Trace, Value, call_name, calls
from fusepass.graph.trace.sharding import is_boundary, is_distributed

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_READS_DATA = frozenset({"item", "tolist", "_local_scalar_dense", "_assert_async"})
_REWIRES_AUTOGRAD = frozenset({"detach_", "requires_grad_"})  # in place, and without reaching an ATen op
_FROM_METADATA = frozenset({
    "empty_like", "full_like", "ones_like", "zeros_like", "rand_like", "randn_like",
    "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros",
})  # fmt: skip


def shadow(module: GraphModule) -> list[Trace]:
    """The traces of `module` and of the checkpointed regions in it. Call it under `fake_tensor.faking`."""
    with _modes_restored(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Dynamo's own run of the graph has given them
        return _Shadow(module, reshaped_in_place(module)).run()


def called_names(module: GraphModule) -> set[str]:
    """The `call_name` of everything that the module calls."""
    return set(map(call_name, calls(module)))


def _tensors(tree: Any) -> list[torch.Tensor]:
    """The tensors in a nested container, with this rank's shard for a DTensor."""
    return [distributed.local_shard(leaf) for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _storage_keys(argument: Any) -> set[int]:
    """The keys of the storages behind a node's argument, in Dynamo's example values."""
    return set(map(fake_tensor.storage_key, _tensors(map_arg(argument, dynamo_graph.example_value))))


def _follow_history(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """Makes our tensor and its views need a gradient, if a write that we did not run made Dynamo's need one."""
    if theirs.requires_grad and not ours.requires_grad and not ours.is_inference():
        with torch.enable_grad():
            base = ours if (base := autograd.base_of(ours)) is None else base
            base.copy_(torch.empty_like(base, requires_grad=True))


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def _modes_restored() -> Iterator[None]:
    """Puts the grad mode and the autocast state back afterwards, since the graph's nodes switch them."""
    autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    cache, depth = torch.is_autocast_cache_enabled(), _autocast_depth()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        for _ in range(_autocast_depth() - depth):
            torch.autocast_decrement_nesting()
        torch.set_autocast_cache_enabled(cache)
        for kind, enabled, dtype in autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


class _Shadow(dispatcher.TorchDispatchMode):
    """Builds the `Trace` of one graph: it evaluates the nodes in order, and as a dispatch mode sees their ATen ops.

    There are two fake tensors for most nodes. "Theirs" is Dynamo's example value, which shows the tensor as it was at
    the end of the graph. "Ours" comes from running the node again.
    """

    def __init__(self, module: GraphModule, reshaped: dict[int, set[Graph]]) -> None:
        super().__init__()
        self.reshaped = reshaped
        self.trace = Trace(module)
        self.inner_traces: list[Trace] = []  # of checkpointed regions
        self.results: dict[Node, Any] = {}  # our own fake tensors, or Dynamo's where a node is not run
        self.latest: dict[int, Value] = {}  # for each tensor object, by its id
        self.tensors: list[torch.Tensor] = []  # held so that no id is used twice
        self.storages: dict[int, Storage] = {}  # by storage key
        self.bodies: dict[GraphModule, set[int]] = {}  # with the storage keys that each writes
        self.written: list[torch.Tensor] = []  # by the present node
        self.names_sdpa_backend = dispatcher.names_sdpa_backend()  # the user does, at the present node
        self.node: Node  # the present one

    def run(self) -> list[Trace]:
        trace, graph = self.trace, self.trace.module.graph
        trace.forward_mode = autograd.in_forward_mode() or dynamo_graph.MAKE_DUAL in called_names(trace.module)
        with autograd.watching_saved_tensors() as saved:
            for position, node in enumerate(graph.nodes):
                self.node, trace.position[node] = node, position
                saved_before = len(saved)
                self.results[node] = self._evaluate(node)
                self._name_result(node)
                trace.saved[node] = self._saved_values(_tensors(saved[saved_before:]))
        self._mark_live()
        traces = [trace, *self.inner_traces]
        if any(map(dynamo_graph.has_unguarded_sizes, graph.find_nodes(op="placeholder"))):
            for each in traces:
                each.sizes_hold = False
        return traces

    def _saved_values(self, saved: list[torch.Tensor]) -> list[Value]:
        """The values that the present node has saved for its backward. SDPA may save views of its tensors."""
        values = [self.latest[id(tensor)] for tensor in saved if id(tensor) in self.latest]
        if saved and self.trace.ops[-1].name == dynamo_graph.SDPA:
            storages, call = set(map(self._storage, saved)), self.trace.ops[-1]
            values += [value for value in (*call.inputs, *call.outputs) if value.storage in storages]
        return values

    def _evaluate(self, node: Node) -> Any:
        """Gives a node's result, and records its ops. A node that cannot be run safely becomes one opaque op."""
        example, name = dynamo_graph.example_value(node), call_name(node)
        args, kwargs = map_arg((node.args, node.kwargs), self.results.__getitem__)
        if node.op in ("placeholder", "get_attr"):
            dynamo_graph.restore_requires_grad(node)
            op = self._new_op([])
            for tensor in _tensors(example):
                value = self._new_value(tensor, op)
                value.storage.external = True
                value.storage.shifted |= symbolic.expression(value.offset) != 0
            return example
        if node.op == "output" or name in _READS_DATA:
            op = self._new_op(_tensors((args, kwargs)))
            op.live = True
            for value in op.inputs:
                value.storage.returned |= node.op == "output"
            return example
        if name in dynamo_graph.MODE_SWITCHES and callable(node.target):
            return node.target(*args, **kwargs)
        if name in dynamo_graph.ASSERTIONS or (example is not None and self._is_metadata(example)):
            return example
        if name in _REWIRES_AUTOGRAD:
            self._opaque(node, args[0], _tensors(args))
        if is_boundary(node):
            return self._boundary(self._call(node, args, kwargs), _tensors((args, kwargs)))
        if name == dynamo_graph.SDPA_SWITCH:
            self.names_sdpa_backend = dispatcher.names_sdpa_backend(dynamo_graph.sdpa_backends(node))
        is_sdpa = name == dynamo_graph.SDPA and dynamo_graph.is_aten_call(node, name)
        if is_sdpa and self._is_plain_call(node, _tensors((args, kwargs))):
            return self._run_sdpa(node, args, kwargs)
        if is_sdpa:  # an op without arguments stands for it, so that it can be reported
            marker = self._append([])
            marker.name, marker.live = name, True
        if node.meta.pop(UNEVALUATED, False):
            with self:
                dynamo_graph.set_example_value(node, self._call(node, args, kwargs))
            return dynamo_graph.example_value(node)
        if self._can_run(node, example) and all(map(self._knows_layout, node.all_input_nodes)):
            # Dynamo has fall-backs for ops without a fake kernel; to us they are opaque.
            try:
                return self._run(node, args, kwargs)
            except RecursionError:  # the dispatch modes may be in disorder
                raise
            except Exception:
                pass
        return self._opaque(node, example, _tensors((args, kwargs)), self._written_by(node))

    def _knows_layout(self, node: Node) -> bool:
        """Whether we know the present layout of its result.

        If that is ever reshaped in place, it must be our own tensor, and we must run every call that reshapes it.
        """
        example = dynamo_graph.example_value(node)
        graphs = self.reshaped.get(id(example))
        return not graphs or (self.results[node] is not example and graphs == {node.graph})

    def _run(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Runs a node and records its ops. If its backward writes an input, an opaque op follows them."""
        first = autograd.next_node_number()
        with self:
            result = self._call(node, args, kwargs)
        if autograd.next_node_number() == first or self.trace.forward_mode:
            return result
        written = written_in_backward((args, kwargs), result, first)
        return self._opaque(node, result, _tensors((args, kwargs)), written) if written else result

    def _is_plain_call(self, node: Node, tensors: list[torch.Tensor]) -> bool:
        """Whether a node can be run, and no tensor of its has a subclass, a transform or a size from data."""
        plain = all(map(fake_tensor.is_plain, tensors)) and not symbolic.depends_on_data(tensors)
        return plain and not is_distributed(node) and all(map(self._knows_layout, node.all_input_nodes))

    def _run_sdpa(self, node: Node, args: Any, kwargs: Any) -> torch.Tensor:
        """Records a call of scaled_dot_product_attention as one op, whichever backend torch would run."""
        result = self._call(node, args, kwargs)
        if node.meta.pop(UNEVALUATED, False):
            dynamo_graph.set_example_value(node, result)
        given = dispatcher.named_arguments(torch.ops.aten.scaled_dot_product_attention.default, args, kwargs)
        op = self._new_op(_tensors(given))
        op.name, op.args = dynamo_graph.SDPA, pytree.tree_map_only(torch.Tensor, self._read, given)
        op.args |= {"names_backend": self.names_sdpa_backend, "autocast": bool(autocast_dtype(result.device))}
        op.args["saves_result"] = bool(result.grad_fn and result.grad_fn.name().startswith("ScaledDotProduct"))
        self._new_value(result, op)
        return result

    def _written_by(self, node: Node) -> set[int]:
        """The keys of Dynamo's storages that an opaque node may write. A custom function's backward counts too."""
        attributes = (source.target for source in node.all_input_nodes if source.op == "get_attr")
        parts = (getattr(self.trace.module, str(name), None) for name in attributes)
        if bodies := [part for part in parts if isinstance(part, GraphModule)]:
            return {key for body in bodies for key in self._written_in(body, node)}
        return set(map(fake_tensor.storage_key, _tensors(written_by(node))))

    def _written_in(self, body: GraphModule, node: Node) -> set[int]:
        """The keys of the storages that one of a node's bodies writes, as a trace of that body shows."""
        name = call_name(node)
        reshaping = (self.reshaped.get(id(dynamo_graph.example_value(source)), ()) for source in node.all_input_nodes)
        if name == dynamo_graph.CUSTOM_FUNCTION and any(body.graph in graphs for graphs in reshaping):
            raise ValueError("a custom function reshapes its input in place, so Dynamo's later shapes may be wrong")
        if body not in self.bodies:
            inner = _Shadow(body, self.reshaped)
            inner.trace.is_recomputed, inner.names_sdpa_backend = True, self.names_sdpa_backend
            grad_enabled = name != dynamo_graph.CUSTOM_FUNCTION and torch.is_grad_enabled()
            with _modes_restored(), torch.set_grad_enabled(grad_enabled):
                traces = inner.run()
            if name in dynamo_graph.CHECKPOINTS:
                self.inner_traces += traces
            self.bodies[body] = {key for key, storage in inner.storages.items() if storage.writes}
        if name != dynamo_graph.REGION:
            return self.bodies[body]
        # Its calls share one body, whose example values are those of the first.
        pairs = zip(body.graph.find_nodes(op="placeholder"), node.args[2:], strict=True)
        written = [given for inside, given in pairs if _storage_keys(inside) & self.bodies[body]]
        return _storage_keys(written)

    @staticmethod
    def _call(node: Node, args: Any, kwargs: Any) -> Any:
        torch.set_autocast_cache_enabled(False)  # a cached cast would go unrecorded
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    def _boundary(self, result: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        """Records a DTensor's making, unwrapping or redistribution as an op that no query sees through.

        The result gets a value of its own, even where the shard is the same tensor object.
        """
        result = torch.ops.aten.alias.default(result)
        self._new_value(distributed.local_shard(result), self._new_op(inputs))
        return result

    @staticmethod
    def _is_metadata(example: Any) -> bool:
        """Whether a result is only numbers, such as a size or a shape."""
        leaves = example if isinstance(example, tuple | list) else [example]
        return bool(leaves) and all(isinstance(leaf, (*_SYMBOLIC, int, float)) for leaf in leaves)

    @staticmethod
    def _can_run(node: Node, example: Any) -> bool:
        """Whether a node may be run once more. One that gives no tensor is there for a side effect, and may not."""
        if node.op == "call_module" or isinstance(node.target, dispatcher.HigherOrderOperator):
            return False
        tensors = _tensors(example)
        if any(map(fake_tensor.is_transformed, tensors)) or symbolic.depends_on_data(example):
            return False
        return bool(tensors) or call_name(node) in ("setitem", "__setitem__")

    def _opaque(self, node: Node, example: Any, inputs: list[torch.Tensor], written: Collection[int] = ()) -> Any:
        """Records a node as one op that may do anything. `written` are the keys of the storages that it writes.

        Dynamo's word is taken for the result, and for which inputs it aliases.
        """
        op = self._new_op(inputs)
        op.opaque = op.live = True
        self.trace.opaque.append(op)
        for value in op.inputs:
            value.storage.exposed = True
        targets = []
        for source in node.all_input_nodes:
            examples = _tensors(dynamo_graph.example_value(source))
            for theirs, ours in zip(examples, _tensors(self.results[source]), strict=False):
                self.storages[fake_tensor.storage_key(theirs)] = self._storage(ours)
                if fake_tensor.storage_key(theirs) in written or fake_tensor.storage_key(ours) in written:
                    targets.append(ours)
                    _follow_history(ours, theirs)
        self._record(op, example, targets)
        return example

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Runs one ATen op of the present node, and records it."""
        if distributed.dtensor_type() in types:
            return NotImplemented  # it then calls us with the ops on its shard
        kwargs = kwargs or {}
        # Under inference_mode these arrive whole. A subclass may handle one itself, as a nested tensor does `size`.
        if dispatcher.is_composite(func) and not fake_tensor.has_subclass(types):
            with self:
                return func.decompose(*args, **kwargs)
        given = dispatcher.named_arguments(func, args, kwargs)
        written = [p.name for p in dispatcher.schema(func).arguments if p.alias_info and p.alias_info.is_write]
        name = func.overloadpacket.__name__
        bound = pytree.tree_map(lambda leaf: self._read(leaf) if isinstance(leaf, torch.Tensor) else leaf, given)
        targets = _tensors([given.get(parameter) for parameter in written])
        before = list(map(self._storage, targets))  # `set_` moves a tensor to another
        result = func(*args, **kwargs)
        if not written and not _tensors(result):
            return result
        op = self._new_op([] if name in _FROM_METADATA else _tensors(given))
        op.args, op.defaults, op.communicates = bound, dispatcher.defaults(func), "c10d" in func.namespace
        if name == "lift_fresh":
            op.args["number"] = fake_tensor.known_number(args[0])
        if func.namespace == "aten" and written in ([], ["self"]):
            op.name = name.removesuffix("_") if written else name
        self._record(op, result, targets, before)
        return result

    def _record(self, op: Op, result: Any, targets: list[torch.Tensor], left: Collection[Storage] = ()) -> None:
        """Notes an op's writes and its outputs. `left` are the storages that the targets had before."""
        for storage in {*left, *map(self._storage, targets)}:
            storage.writes.append(op)
        for tensor in {id(tensor): tensor for tensor in _tensors(result) + targets}.values():
            self._new_value(tensor, op)
        self.written += targets

    def _new_op(self, reads: list[torch.Tensor]) -> Op:
        return self._append([self._read(tensor) for tensor in reads])

    def _append(self, inputs: list[Value]) -> Op:
        op = Op(len(self.trace.ops), self.node, inputs=inputs, grad_enabled=torch.is_grad_enabled())
        for value in inputs:
            value.users.append(op)
        self.trace.ops.append(op)
        return op

    def _storage(self, tensor: torch.Tensor) -> Storage:
        return self.storages.setdefault(fake_tensor.storage_key(tensor), Storage())

    def _new_value(self, tensor: torch.Tensor, op: Op) -> Value:
        plain, storage = fake_tensor.is_plain(tensor), self._storage(tensor)
        handles = self.latest[id(tensor)].handles if id(tensor) in self.latest else []
        shape, strides = tuple(tensor.shape), tensor.stride() if plain else (0,) * tensor.ndim
        layout = shape, strides, tensor.storage_offset() if plain else 0
        value = Value(*layout, tensor.dtype, tensor.device, plain, storage, op, len(storage.writes), handles)
        self.latest[id(tensor)] = value
        self.tensors.append(tensor)
        op.outputs.append(value)
        storage.states[value.writes_seen].append(value)
        return value

    def _read(self, tensor: torch.Tensor) -> Value:
        """The value that a tensor holds now. It is a new one if the storage was written through another view."""
        if id(tensor) not in self.latest:
            return self._new_value(tensor, self._append([]))
        value = self.latest[id(tensor)]
        missed = value.storage.writes[value.writes_seen :]
        if missed:
            written = [output for write in missed for output in write.outputs if output.storage is value.storage]
            value = self._new_value(tensor, self._append([value, *written]))
            value.op.rereads = True
            value.visible, value.requires_grad = bool(value.handles), tensor.requires_grad
        return value

    def _name_result(self, node: Node) -> None:
        """Notes what Dynamo's graph can name by this node: its result, and the symbolic sizes of that."""
        while self.written:  # autograd has only now seen the write, and an assignment has no result
            tensor = self.written.pop()
            value = self.latest[id(tensor)]
            value.requires_grad = tensor.requires_grad
            value.visible |= value.op.opaque and bool(value.handles)
        result = self.results[node]
        if isinstance(result, torch.Tensor):
            value = self._read(distributed.local_shard(result))
            value.handles.append(node)
            value.visible, value.requires_grad = True, result.requires_grad
            for axis, size in enumerate(result.shape):
                if isinstance(size, torch.SymInt) and id(dynamo_graph.example_value(node)) not in self.reshaped:
                    self.trace.numbers.setdefault(symbolic.expression(size), NumberSource(node, axis))
        elif isinstance(result, torch.SymInt | torch.SymFloat):
            self.trace.numbers.setdefault(symbolic.expression(result), NumberSource(node))

    def _mark_live(self) -> None:
        """Marks the ops on which the graph's results, or its writes to the caller's tensors, depend."""
        for op in reversed(self.trace.ops):
            escapes = any(value.storage.external and op in value.storage.writes for value in op.outputs)
            op.live = op.live or escapes or any(user.live for value in op.outputs for user in value.users)
