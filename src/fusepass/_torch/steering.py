"""Dynamo's settings for the graphs of `compile_blocks`, the moment at which they are applied, and its errors."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any
from unittest import mock

import torch

Steer = Callable[[CodeType, Callable[[], bool]], None]
RECOMPILE_LIMIT = "torch._dynamo.config.recompile_limit"  # for messages


@functools.cache
def steer_compilations(steer: Steer) -> None:
    """From now on Dynamo calls `steer(code, compile_frame)` for each frame that has no fitting graph.

    `compile_frame()` says whether it has made one. If it is not called, the frame runs eagerly this once.

    With this patch, settings need only hold while a frame compiles. Set around each call, they would cost host time,
    and in torch 2.11, where all threads share them, two calls that overlap would leave them set for good.
    """
    from torch._dynamo.convert_frame import CatchErrorsWrapper
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    convert = CatchErrorsWrapper.__call__
    run_only = FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.RUN_ONLY)

    def steered(wrapper: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        result = ConvertFrameReturn(frame_exec_strategy=run_only, apply_to_code=False)

        def compile_frame() -> bool:
            nonlocal result
            result = convert(wrapper, frame, *args, **kwargs)
            return result.guarded_code is not None

        steer(frame.f_code, compile_frame)
        return result

    CatchErrorsWrapper.__call__ = steered  # type: ignore[method-assign, assignment]


@contextmanager
def settings_for_blocks(whole: bool, duck_sizing: bool) -> Iterator[None]:
    """The context in which to compile a graph for many blocks and all lengths.

    With `whole`, a graph break raises. Without it, a frame that fails to compile runs eagerly. With
    `duck_sizing`, sizes that are equal now get one symbol, and must stay equal.

    `fullgraph=True` would not do: a forced backend ignores it, and in torch 2.11 two threads whose calls overlap leave
    Dynamo compiling nothing after any graph break.
    """
    from torch._dynamo import config, convert_frame, utils
    from torch._functorch._aot_autograd import graph_compile
    from torch.fx.experimental import _config as shapes

    settings = {
        "assume_static_by_default": False,
        "specialize_float": True,  # a symbolic float costs a second trace
        "skip_nnmodule_hook_guards": False,  # else a block whose part has a hook would run the graph of one without
        "skip_fsdp_guards": False,  # likewise for a block under FSDP with another constant
        # A transformers layer sets a context variable, which would send all of a checkpointed one to eager.
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        "recompile_limit": config.accumulated_recompile_limit,  # the caller counts the graphs
        "suppress_errors": not whole,
        "fail_on_recompile_limit_hit": False,  # which excludes `suppress_errors`
    }
    if whole:
        settings |= {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    sources = rf"{torch.compiler.config.dynamic_sources},.*\.layer_(idx|id|index)$"
    with (
        convert_frame.compile_lock,
        config.patch(settings),
        # With donated buffers `retain_graph=True` raises. `donated_buffer=False` would have to hold in the backward.
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
        shapes.patch(use_duck_shape=duck_sizing),  # type: ignore[attr-defined]
        torch.compiler.config.patch(dynamic_sources=sources),  # type: ignore[attr-defined]
    ):
        earlier = utils._get_error_on_graph_break()
        utils._set_error_on_graph_break(whole)
        try:
            yield
        finally:
            utils._set_error_on_graph_break(earlier)


def recompile_limit() -> int:
    from torch._dynamo import config

    return config.recompile_limit


def forced_backend() -> Any:
    """The backend that `torch.compiler.set_stance` has put in the place of all others, or None."""
    from torch._dynamo import eval_frame, lookup_backend

    backend = eval_frame._stance.backend
    return None if backend is None else lookup_backend(backend)


def never_compile_alone(code: CodeType) -> None:
    """Has Dynamo trace this code only as a part of a caller."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(code)


def is_graph_break(error: BaseException) -> bool:
    """Whether a compilation as one graph has failed on something that Dynamo can otherwise leave to Python."""
    from torch._dynamo import exc

    return isinstance(error, exc.Unsupported | exc.UserError | exc.UncapturedHigherOrderOpError)


def backend_error(error: BaseException) -> BaseException | None:
    """What the backend has raised, if that is why a compilation has failed."""
    return getattr(error, "inner_exception", None)
