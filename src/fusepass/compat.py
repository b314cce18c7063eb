"""Every private torch name that fusepass uses, so that a new torch release is checked in one place."""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType, SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDispatchMode", "tree_leaves", "tree_map"]

# Calls in Dynamo's graphs, by name.
MODE_SWITCHES = frozenset({
    "_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode", "_enter_autocast", "_exit_autocast",
    "set_autocast_enabled", "set_autocast_dtype", "set_autocast_cache_enabled", "clear_autocast_cache",
    "autocast_increment_nesting", "autocast_decrement_nesting",
})  # fmt: skip
ASSERTIONS = frozenset({
    "_assert", "_assert_scalar", "_check", "_check_is_size", "_log_api_usage_once", "sym_constrain_range",
    "sym_constrain_range_for_size",
})  # fmt: skip
CHECKPOINTS = frozenset({"tag_activation_checkpoint", "wrap_activation_checkpoint"})
CUSTOM_FUNCTION = "autograd_function_apply"
REGION = "invoke_subgraph"  # its arguments are a body, a name, and the body's inputs
MAKE_DUAL = "_make_dual"
TRITON_LAUNCH = "triton_kernel_wrapper_mutation"

_KEYED = "unsafe_marked_cacheable_functions"  # an entry of inductor's config that is part of its caches' keys


def inductor(mode: str | None, options: dict[str, Any]) -> Any:
    """The callable that `torch.compile(backend="inductor", mode=..., options=...)` would use."""
    return torch._TorchCompileInductorWrapper(mode, options or None, None)


def call_directly_from_inductor(op: OpOverload, attribute: str) -> None:
    """The Python code that inductor generates will call this attribute of the op in its place."""
    from torch._inductor.codegen import custom_extern_kernel_codegen as custom
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine
    from torch._inductor.virtualized import V

    name = f"torch.ops.{op}"

    def generate(node: Any, write: Callable[[Any], None]) -> None:
        node.python_kernel_name = f"{name}.{attribute}"
        write(ExternKernelAllocLine(V.graph.wrapper_code, node))

    custom.CUSTOM_EXTERN_KERNEL_CODEGEN[name] = custom.CustomCodegen(python=generate)


def add_to_cache_key(compiler: Any, entry: str, key: str) -> None:
    """Of inductor's cache and of AOTAutograd's."""
    from torch._inductor import config

    compiler.config[_KEYED] = {**compiler.config.get(_KEYED, getattr(config, _KEYED)), entry: key}


def has_default_settings(compiler: Any) -> bool:
    """Whether the user has asked inductor for no mode, no option and no CUDA graphs."""
    from torch._inductor import config

    return compiler.config.keys() <= {_KEYED} and not config.triton.cudagraphs


def fallback_random(options: dict[str, Any]) -> bool:
    from torch._inductor import config

    return bool(options.get("fallback_random", options.get("fallback-random", config.fallback_random)))


def is_recompiling() -> bool:
    """Whether Dynamo has compiled the present frame before."""
    from torch._guards import CompileContext

    return bool(getattr(CompileContext.current_compile_id(), "frame_compile_id", 0))


def comes_from_an_argument(number: Any) -> bool:
    """Whether a symbolic number depends on a float that the compiled function was given, and not on an attribute."""
    from torch._dynamo.source import AttrSource

    def is_attribute(source: Any) -> bool:
        return source is not None and (isinstance(source, AttrSource) or is_attribute(getattr(source, "base", None)))

    floats = (symbol for symbol in number.node.expr.free_symbols if not symbol.is_integer)
    return any(not all(map(is_attribute, number.node.shape_env.var_to_sources.get(symbol, ()))) for symbol in floats)


def example_value(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def set_example_value(node: torch.fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def fake_mode_of(graph: torch.fx.Graph) -> Any:
    """The mode of Dynamo's example values. A backend is handed another, which belongs to AOTAutograd."""
    from torch._guards import TracingContext

    values = (local_shard(value) for node in graph.nodes for value in tree_leaves(example_value(node)))
    mode = next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)
    return mode or TracingContext.get().fake_mode


@contextmanager
def faking(fake_mode: Any) -> Iterator[None]:
    """Runs torch calls on fake tensors without leaving a guard or a pending symbol behind.

    Nor do saved-tensor hooks see them: activation checkpointing around a first call would count them.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing

    with ExitStack() as stack:
        stack.enter_context(fake_mode)
        stack.enter_context(_disable_saved_tensors_hooks_during_tracing())
        stack.enter_context(enable_python_dispatcher())
        if fake_mode.shape_env is not None:
            stack.enter_context(fake_mode.shape_env.suppress_guards())
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


@contextmanager
def watching_saved_tensors() -> Iterator[list[torch.Tensor]]:
    """Inside `faking`, lists the tensors that autograd saves. No backward of theirs can run once it has ended."""
    tensors: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    autograd = torch._C._autograd
    was_tracing = autograd._saved_tensors_hooks_set_tracing(False)
    why_disabled = autograd._saved_tensors_hooks_get_disabled_error_message()
    autograd._saved_tensors_hooks_enable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, tensors.__getitem__):
            yield tensors
    finally:
        autograd._saved_tensors_hooks_set_tracing(was_tracing)
        if why_disabled is not None:
            autograd._saved_tensors_hooks_disable(why_disabled, False)
        tensors.clear()  # a saved result would keep itself alive


@contextmanager
def never_recomputed() -> Iterator[None]:
    """Has AOTAutograd save the results of the ops inside, at any memory budget. In a checkpoint, that decides."""
    from torch.utils.checkpoint import CheckpointPolicy

    meta = torch.fx.traceback.get_current_meta()
    if not torch.fx.traceback.has_preserved_node_meta() or "recompute" in meta:
        yield
        return
    meta["recompute"] = CheckpointPolicy.MUST_SAVE
    try:
        yield
    finally:
        del meta["recompute"]


@contextmanager
def keeping_what_our_ops_save() -> Iterator[None]:
    """Around inductor. Its backward neither overwrites those tensors nor, at a memory budget of 0, computes them anew.

    Any "donated" buffer makes a later `retain_graph=True` raise, even in a graph that would otherwise have none.
    """
    from torch._functorch import config
    from torch._functorch._aot_autograd import graph_compile

    collect = graph_compile.collect_bw_donated_buffer_idxs

    def storages(nodes: Iterable[torch.fx.Node]) -> set[int]:
        values = tree_leaves([node.meta.get("val") for node in nodes])
        return {storage_key(value) for value in values if isinstance(value, torch.Tensor)}

    def collect_others(forward: Any, backward: Any, metadata: Any) -> list[int]:
        ours = storages(node for node in forward.graph.nodes if getattr(node.target, "namespace", "") == "fusepass")
        saved = forward.graph.output_node().args[0][metadata.tensors_saved_for_backwards_slice]
        first = metadata.num_symints_saved_for_bw
        return [at for at in collect(forward, backward, metadata) if not storages([saved[at - first]]) & ours]

    budget = {} if config.activation_memory_budget else {"activation_memory_budget": 1e-9}  # 0 ignores `MUST_SAVE`
    with mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", collect_others), config.patch(budget):
        yield


@contextmanager
def dispatch_modes_restored() -> Iterator[None]:
    """Puts the dispatch modes back after an error. A `RecursionError` inside a mode's `__exit__` leaves it on."""
    state: Any = torch.utils._python_dispatch
    modes = state._get_current_dispatch_mode_stack()
    flags = {name: value for name, value in vars(state).items() if name.startswith("_is_in_")}
    try:
        yield
    except Exception:
        while torch._C._len_torch_dispatch_stack():
            state._pop_mode()
        for mode in modes:
            state._push_mode(mode)
        vars(state).update(flags)
        state.set_is_in_mode_without_ignore_compile_internals(state._is_in_any_mode_without_ignore_compile_internals)
        raise


def copied_graphs(module: torch.fx.GraphModule) -> list[tuple[torch.fx.GraphModule, torch.fx.Graph]]:
    """Its own graph and those of its bodies, with the source that Dynamo has noted on each input."""
    copies = [(part, copy.deepcopy(part.graph)) for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    for part, graph in copies:
        for node, twin in zip(part.graph.nodes, graph.nodes, strict=True):
            if hasattr(node, "_dynamo_source"):
                twin._dynamo_source = node._dynamo_source
    return copies


def unfaked() -> AbstractContextManager[Any]:
    """Inside `faking`, runs torch calls on real tensors."""
    return _disable_current_modes()


def known_number(tensor: torch.Tensor) -> Any:
    """The one element of a constant that is being lifted into a fake graph; None if it has more, or is unknown."""
    real = tensor.constant if isinstance(tensor, FakeTensor) else tensor
    with unfaked():
        return real.item() if real is not None and real.numel() == 1 and real.is_cpu else None


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not is_transformed(tensor)


def has_subclass(types: Iterable[type]) -> bool:
    """Whether a tensor subclass is among the types that a dispatch mode is given."""
    return any(kind is not FakeTensor for kind in types)


def is_real(tensor: torch.Tensor) -> bool:
    """Whether ops on it run, and are not being traced."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()


def has_address(tensor: torch.Tensor) -> bool:
    """A traced or batched tensor has none."""
    return is_real(tensor) and torch._C._has_storage(tensor)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it lives inside vmap, grad or another of torch.func's transforms."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def restore_requires_grad(node: torch.fx.Node) -> None:
    """After `x.data = y`, torch 2.14 leaves the example of an input x as if it needed no gradient."""
    for user in node.users:
        swaps = "shallow_copy_data_" in str(user.target) and user.args[0] is node
        if swaps and example_value(user).requires_grad and not example_value(node).requires_grad:
            example_value(node).requires_grad_()


def has_unguarded_sizes(node: torch.fx.Node) -> bool:
    """After `x.data = y`, Dynamo drops the guards that tie an input's symbolic sizes to the others'."""
    names = (getattr(user.target, "__name__", "") for user in node.users if user.args[:1] == (node,))
    swapped = any(name in ("set_", "shallow_copy_data_") for name in names)
    return swapped and any(isinstance(size, torch.SymInt) for size in example_value(node).shape)


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if is_plain(tensor) else id(tensor)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_read_only_view(tensor: torch.Tensor) -> bool:
    """Whether autograd cannot record a write to it: `chunk` or its kin made it, or it was made without gradients."""
    autograd: Any = torch._C._autograd
    return tensor._base is not None and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT


def next_node_number() -> int:
    """Each thread numbers autograd's nodes in the order in which it makes them."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def nodes_since(start: int, values: Iterable[Any]) -> set[Any]:
    """The autograd nodes behind `values` that were made since `next_node_number` gave `start`."""
    found, pending = set(), [getattr(value, "grad_fn", None) for value in values]
    while pending:
        if (node := pending.pop()) is not None and node not in found and node_number(node) >= start:
            found.add(node)
            pending += (before for before, _ in node.next_functions)
    return found


def blank_gradients(node: Any) -> list[torch.Tensor]:
    """One for each result of the autograd node's forward."""
    return [torch.empty(like.shape, dtype=like.dtype, device=like.device) for like in node._input_metadata]


def behind_an_error(message: str, tensor: torch.Tensor, sources: Sequence[torch.Tensor]) -> torch.Tensor:
    """An alias of `tensor` that autograd takes for a function of the `sources`, and whose backward raises."""
    return torch._C._functions.DelayedError(message.encode(), 1 + len(sources))(tensor, *sources)[0]  # type: ignore[attr-defined]


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made the node."""
    return node._forward_cls


def is_compiled_backward(node: Any) -> bool:
    """Whether it is the autograd node of a graph that AOTAutograd compiled."""
    return type(node).__name__ == "CompiledFunctionBackward"


def may_be_an_input(tensor: torch.Tensor) -> bool:
    """Of the graph that AOTAutograd is tracing. There an error node stands for whatever computed an input."""
    return tensor.grad_fn is None or tensor.grad_fn.name() == "torch::autograd::Error"


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def schemas(function: Any) -> list[Any]:
    """Of a library op, or of all its overloads. Any other function has none."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return [schema(getattr(function, name)) for name in function.overloads()]
    return [schema(function)] if isinstance(function, OpOverload) else []


def schema(op: OpOverload) -> Any:
    return op._schema


def written_by_kernel(launch: dict[str, Any]) -> list[Any]:
    """Given the keywords of a `TRITON_LAUNCH`. torch reads the kernel's code, and names every tensor if it cannot."""
    from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors

    given, descriptors = launch["kwargs"], launch["tma_descriptor_metadata"]
    return [
        given[name]
        for name in get_mutated_tensors(launch["kernel_idx"], launch["constant_args_idx"], given, descriptors)
    ]


def is_composite(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and op._can_decompose()


def hint(number: Any) -> Any:
    """The value that a symbolic number has in the call being compiled; None if it depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def is_settled(condition: Any) -> bool:
    """Whether a bool or a SymBool is the same for all the sizes that the graph may get."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition) or statically_known_true(torch.sym_not(condition))


def may_be_guarded(condition: Any) -> bool:
    """Not if it is settled. Nor if it would narrow a declared range, or leave a size one value, which would raise."""
    from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

    if is_settled(condition):
        return False
    formula, sizes = condition.node.expr, condition.node.shape_env
    for tracked in sizes.tracked_fakes or ():
        limits = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for size, limit in zip(getattr(tracked.fake, "shape", ()), limits, strict=False):
            declared = isinstance(size, torch.SymInt) and isinstance(limit, StrictMinMaxConstraint)
            if declared and size.node.expr.free_symbols & formula.free_symbols:
                return False
    (symbol, *others), bounds = formula.free_symbols, sizes.var_to_range
    if others or "Mod(" in str(formula):
        return True
    present = int(sizes.backed_var_to_val[symbol])
    neighbours = (size for size in (present - 1, present + 1) if size in bounds[symbol])
    return any(bool(formula.subs(symbol, size)) == hint(condition) for size in neighbours)


def size_guards() -> list[Any]:
    """The live list of them for the frame that is being compiled. Each has an `expr`."""
    from torch._guards import TracingContext

    sizes = getattr(getattr(TracingContext.try_get(), "fake_mode", None), "shape_env", None)
    return sizes.guards if sizes else []


def hint_if_bounded(size: Any) -> Any:
    """Its present value if it has a maximum, as from `mark_dynamic`. A guard that narrowed that range would raise."""
    symbolic = isinstance(size, torch.SymInt)
    return hint(size) if symbolic and size.node.shape_env.bound_sympy(size.node.expr).upper.is_Integer else size


def expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt | torch.SymFloat) else number


def depends_on_data(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return any(isinstance(leaf, torch.Tensor) and free_unbacked_symbols(leaf) for leaf in tree_leaves(value))


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """Inductor's `empty_strided`, which skips the dispatcher. On a GPU it allocates on the current one."""
    guards = torch._C._dynamo.guards
    return guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu  # type: ignore[attr-defined]


def sdpa_backend(q: torch.Tensor, kv: torch.Tensor, dropout: float, causal: bool) -> SDPBackend:
    """The kernel that `scaled_dot_product_attention` would run on these real tensors, with `kv` as K and as V."""
    return SDPBackend(torch._fused_sdp_choice(q, kv, kv, None, dropout, causal, enable_gqa=q.size(1) != kv.size(1)))


def pin_strides(tensor: torch.Tensor) -> torch.Tensor:
    """In a traced graph. Inductor is otherwise free to store it in another order."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(tensor, tensor.stride())


def below_autograd() -> AbstractContextManager[Any]:
    """Inside, an op goes straight to its kernel."""
    return torch._C._AutoDispatchBelowAutograd()


def release_saved_tensors(ctx: Any) -> None:
    """Lets a backward free each of them once it is done with it, unless the graph is retained."""
    if not torch.compiler.is_dynamo_compiling():  # compiled autograd cannot trace the call, and would warn
        ctx.maybe_clear_saved_tensors()


_PLAIN_CUDA = functools.reduce(
    torch._C.DispatchKeySet.add,
    ("ADInplaceOrView", "AutogradCUDA", "AutocastCUDA"),
    torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA),
)


def go_straight_to_cuda(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether no mode, subclass, transform or lazy negation stands between an op on them and its CUDA kernel."""
    keys = map(torch._C._dispatch_keys, tensors)
    return not torch._C._len_torch_dispatch_stack() and all(map(_PLAIN_CUDA.__eq__, keys))


def is_observed() -> bool:
    """Whether a dispatch mode or the profiler expects to see each op."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._autograd._profiler_enabled()


def skips_autograd() -> bool:
    """Whether the dispatcher now passes over autograd kernels, as in inference mode and inside another op."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)


def has_lazy_values(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether one is negated or zero without its memory showing it, which only the dispatcher resolves."""
    return any(map(torch.Tensor.is_neg, tensors)) or any(map(torch.Tensor._is_zerotensor, tensors))


def current_gpu() -> int:
    """`torch.cuda.current_device()`, for callers that already hold a CUDA tensor."""
    return torch._C._cuda_getDevice()


def stream_getter(device: torch.device) -> Callable[[], int]:
    """Gives the address of the device's current stream."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index) if device.type == "cuda" else int


def layout_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Tells whether other tensors have the shapes, strides, dtypes and devices of these, which it does not keep.

    It fails whenever one object is given twice.
    """
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def dtensor_type() -> Any:
    """Without importing it, which takes a second. Until something has, this is a class that nothing belongs to."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own tensor on this rank, and any other tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, dtensor_type()) else tensor  # type: ignore[attr-defined]


def backend_of(model: Any) -> tuple[Any, dict[str, Any]]:
    """The backend that torch.compile was given for `model`, and its keywords. None for inductor and for no backend."""
    if isinstance(model, torch.nn.Module):
        model = model._compiled_call_impl or (model.forward if hasattr(model, "_orig_mod") else None)
    backend = None
    while inspect.isfunction(model) and backend is None:
        cells = dict(zip(model.__code__.co_freevars, model.__closure__ or (), strict=True))
        backend = cells["callback"].cell_contents if "callback" in cells else None
        model = getattr(model, "__wrapped__", None)
    while backend is not None and not isinstance(backend, torch._TorchCompileWrapper):
        backend = getattr(backend, "_torchdynamo_orig_backend", None)
    return (backend.compiler_fn, backend.kwargs) if backend else (None, {})


def is_compiled(model: Any) -> bool:
    """A module, for any backend. A function, for any but inductor, with which libraries compile their helpers."""
    if isinstance(model, torch.nn.Module):
        return model._compiled_call_impl is not None or hasattr(model, "_orig_mod")
    return backend_of(model)[0] is not None


def _tracer() -> Any:
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls, "current_tx", None)


def frame_notes(tracer: Any = None) -> dict[str, Any]:
    """A place for notes on the frame that Dynamo is compiling. They outlast `trace_again`, and nothing else."""
    tracer = tracer or _tracer()
    return vars(tracer.speculation_log).setdefault("fusepass", {}) if tracer else {}


def frame_code() -> Any:
    """Of the frame that Dynamo is compiling, if it is compiling one."""
    return _tracer() and _tracer().output.root_tx.f_code


@functools.cache
def on_recompile_limit(callback: Callable[[CodeType, str], None]) -> None:
    """From now on it gets each function that Dynamo refuses to compile again, and the name of the limit."""
    from torch._dynamo import convert_frame

    exceeds = convert_frame.exceeds_recompile_limit

    def watched(*args: Any, **kwargs: Any) -> tuple[bool, str]:
        exceeded, setting = exceeds(*args, **kwargs)
        if exceeded:
            callback(sys._getframe(1).f_locals["code"], f"torch._dynamo.config.{setting}")
        return exceeded, setting

    convert_frame.exceeds_recompile_limit = watched


def restart_signals() -> tuple[type[Exception], ...]:
    """The exceptions by which a backend steers Dynamo."""
    from torch._dynamo.exc import RestartAnalysis, SkipFrame

    return RestartAnalysis, SkipFrame


def graph_break() -> tuple[str, str] | None:
    """Where and why the graph that is being compiled ends early."""
    ending = _tracer() and _tracer().output.compile_subgraph_reason
    if not ending or not ending.graph_break:
        return None
    frames = [f"{frame.filename}:{frame.lineno}" for frame in ending.user_stack]
    return frames[-1] if frames else "unknown", ending.reason


def trace_again() -> NoReturn:
    """From a backend. Dynamo also forgets the graph breaks that it has found in this frame."""
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis  # the one kind that a backend may raise

    _tracer().speculation_log.clear()
    raise TensorifyScalarRestartAnalysis


@functools.cache
def answer_package_probes(is_absent: Callable[[dict[str, Any], Any], bool]) -> None:
    """From now on Dynamo traces `find_spec(name)` and `import name` where `is_absent(the frame's notes, name)`."""
    from importlib.util import find_spec

    from torch._dynamo import exc, symbolic_convert, variables

    def with_find_spec(call: Any) -> Any:
        def call_function(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
            probes = variable.value is find_spec and len(args) == 1 and not kwargs and args[0].is_python_constant()
            if probes and is_absent(frame_notes(tracer), args[0].as_python_constant()):
                return variables.ConstantVariable.create(None)
            return call(variable, tracer, args, kwargs)

        return call_function

    def with_failed_imports(step: Any) -> Any:
        def import_name(tracer: Any, instruction: Any) -> None:
            package = instruction.argval.partition(".")[0]
            if tracer.stack[-2].as_python_constant() == 0 and is_absent(frame_notes(tracer), package):
                exc.raise_observed_exception(ModuleNotFoundError, tracer, args=[f"No module named {package!r}"])
            step(tracer, instruction)

        return import_name

    skipped: Any = variables.functions.SkipFunctionVariable
    skipped.call_function = with_find_spec(skipped.call_function)
    for kind in (symbolic_convert.InstructionTranslator, symbolic_convert.InliningInstructionTranslator):
        kind.dispatch_table[dis.opmap["IMPORT_NAME"]] = with_failed_imports(kind.IMPORT_NAME)


def ddp_splitter(module: torch.fx.GraphModule) -> Any:
    """The DDPOptimizer that has cut `module` out of a frame's graph, if one has. It serves that frame alone."""
    is_piece = getattr(getattr(module, "compile_subgraph_reason", None), "reason", "").startswith("DDPOptimizer")
    return getattr(_tracer().output.compiler_fn, "__self__", None) if is_piece and _tracer() else None


def traced_graph() -> torch.fx.GraphModule:
    """The frame's whole graph, also when the backend has been handed a piece."""
    return _tracer().output.graph.owning_module


def take_over_split(splitter: Any) -> Callable[..., Any]:
    """Stops it from splitting, and gives a function of a compiler, a graph and its inputs that does."""
    sizes = {name: getattr(splitter, name) for name in ("bucket_bytes_cap", "first_bucket_cap")}
    splitter.bucket_bytes_cap = splitter.first_bucket_cap = sys.maxsize
    add_param_args = type(splitter).add_param_args

    class Splitter(type(splitter)):  # type: ignore[misc]
        def add_param_args(self, bucket: Any, node: torch.fx.Node) -> None:
            """Our ops take their parameters in lists."""
            add_param_args(self, bucket, SimpleNamespace(args=node.all_input_nodes))

    return lambda compiler, *graph: Splitter(backend_compile_fn=compiler, **sizes).compile_fn(*graph)


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


@contextmanager
def throwaway_compilation() -> Iterator[None]:
    """Afterwards, functions compiled inside have no cache entry left to count against the recompile limit."""
    from torch._dynamo import config, convert_frame, eval_frame

    def entries() -> dict[Any, int]:
        codes = filter(None, (reference() for reference in convert_frame.input_codes.seen))
        return {code: len(eval_frame._debug_get_cache_entry_list(code)) for code in codes}

    before = entries()
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit, automatic_dynamic_shapes=False):
            yield
    finally:
        for code, count in entries().items():
            if count != before.get(code, 0):
                eval_frame.reset_code(code)
