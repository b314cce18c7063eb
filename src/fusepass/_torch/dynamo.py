"""Dynamo as it compiles a frame: what it knows of the frame, and the ways to steer it."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import torch


def is_recompiling() -> bool:
    """Whether Dynamo has compiled the present frame before."""
    from torch._guards import CompileContext

    return bool(getattr(CompileContext.current_compile_id(), "frame_compile_id", 0))


def backend_of(model: Any) -> tuple[Any, dict[str, Any]]:
    """The backend that torch.compile was given for `model`, and its keywords. None for inductor and for no backend."""
    if isinstance(model, torch.nn.Module):
        model = model._compiled_call_impl or (model.forward if hasattr(model, "_orig_mod") else None)
        model = model if inspect.isfunction(model) else getattr(model, "__wrapped__", None)
    backend = None
    while inspect.isfunction(model) and backend is None:
        cells = dict(zip(model.__code__.co_freevars, model.__closure__ or (), strict=True))
        backend = cells["callback"].cell_contents if "callback" in cells else None
        model = getattr(model, "__wrapped__", None)
    while backend is not None and not isinstance(backend, torch._TorchCompileWrapper):
        backend = getattr(backend, "_torchdynamo_orig_backend", None)
    return (backend.compiler_fn, backend.kwargs) if backend else (None, {})


def is_compiled(model: Any) -> bool:
    """Whether a module is compiled with any backend, or a function with any but inductor.

    Libraries compile their helper functions with inductor.
    """
    if isinstance(model, torch.nn.Module):
        return model._compiled_call_impl is not None or hasattr(model, "_orig_mod")
    return backend_of(model)[0] is not None


def current_tracer() -> Any:
    """Dynamo's bytecode interpreter for the frame that this thread is compiling, or None."""
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls, "current_tx", None)


def frame_notes(tracer: Any = None) -> dict[str, Any]:
    """A place for notes on the frame that Dynamo is compiling. They outlast `trace_again`, and nothing else."""
    tracer = tracer or current_tracer()
    return vars(tracer.speculation_log).setdefault("fusepass", {}) if tracer else {}


def frame_code() -> Any:
    """The code object of the frame that Dynamo is compiling, if it is compiling one."""
    return current_tracer() and current_tracer().output.root_tx.f_code


@functools.cache
def on_recompile_limit(callback: Callable[[CodeType, str], None]) -> None:
    """From now on `callback` gets each function that Dynamo refuses to compile again, and the name of the limit.

    This patch only watches. Without it the report would list sites as fused that now run eagerly, as in a block that
    loops over chunks, where each count of chunks is another graph.
    """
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


class GraphBreak(NamedTuple):
    source: str  # file:line
    reason: str  # in Dynamo's words


def graph_break() -> GraphBreak | None:
    """Where and why the graph that is being compiled ends early, if it does."""
    ending = current_tracer() and current_tracer().output.compile_subgraph_reason
    if not ending or not ending.graph_break:
        return None
    frames = [f"{frame.filename}:{frame.lineno}" for frame in ending.user_stack]
    return GraphBreak(frames[-1] if frames else "unknown", ending.reason)


def trace_again() -> NoReturn:
    """From a backend, has Dynamo trace the frame anew. It forgets the graph breaks that it has found there."""
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis  # the one kind that a backend may raise

    current_tracer().speculation_log.clear()
    raise TensorifyScalarRestartAnalysis


@functools.cache
def answer_package_probes(is_absent: Callable[[dict[str, Any], Any], bool]) -> None:
    """From now on Dynamo traces `find_spec(name)` and `import name` where `is_absent(the frame's notes, name)`.

    In bf16, Hugging Face's ESMFold asks for DeepSpeed in both ways just before each triangle attention's softmax. If
    either breaks the graph, as both do in torch 2.11, only 3 of a block's 5 sites fuse. Frames without the note, such
    as those of other backends, are traced as before.
    """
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


def traced_graph() -> torch.fx.GraphModule:
    """The frame's whole graph, also when the backend has been handed a piece."""
    return current_tracer().output.graph.owning_module


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` has wrapped, or else the model as it is."""
    return getattr(model, "_orig_mod", model)


@contextmanager
def throwaway_compilation() -> Iterator[None]:
    """Compiles without the recompile limit, and afterwards leaves no cache entry to count against it."""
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
