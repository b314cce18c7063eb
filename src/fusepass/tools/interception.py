"""Stands between a command and `torch.compile` for `fusepass explain`, and notes the graphs and the graph breaks."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule

from fusepass._torch import dynamo
from fusepass.backend import Backend, default_backend, options_for
from fusepass.backend.driver import sites_on_a_gpu
from fusepass.tools.explain import inspecting
from fusepass.tools.journal import Journal


class Interception:
    """Has every graph inspected, and compiled only if it is on a GPU and meant for fusepass.

    `on_own_call` is called whenever the command itself asks for a compilation.
    """

    def __init__(self, journal: Journal, on_own_call: Callable[[], None]) -> None:
        self._journal, self._on_own_call = journal, on_own_call
        self._backends: dict[Backend | None, Callable[..., Any]] = {}

    def patch(self) -> Any:
        """The context in which the calls of `torch.compile` are intercepted."""
        original = torch.compile

        @functools.wraps(original)
        def compile(model: Any = None, **settings: Any) -> Any:
            caller = sys._getframe(1)
            package = caller.f_globals.get("__name__", "").partition(".")[0]
            if package == "torch" and caller.f_code.co_name != "compile":  # as in torch.cond, unlike Module.compile
                return original(model, **settings)
            in_library = package not in ("torch", "__main__") and f"-packages{os.sep}" in caller.f_code.co_filename
            is_helper = in_library and "backend" not in settings and (model is None or inspect.isfunction(model))
            if package != "fusepass" and not is_helper:
                self._on_own_call()
            return original(model, **{**settings, "backend": self._backend_for(settings.get("backend"))})

        return mock.patch.object(torch, "compile", compile)

    def _backend_for(self, asked: Any) -> Callable[..., Any]:
        """What replaces the command's backend: the same object each time, so that equal blocks share a compilation."""
        ours = default_backend if asked == "fusepass" else asked if isinstance(asked, Backend) else None

        def watched(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
            on_gpu = any(isinstance(value, torch.Tensor) and value.is_cuda for value in inputs)
            chosen = ours if ours and on_gpu else inspecting(sites_on_a_gpu, options_for(ours, settings.get("options")))
            compiled = chosen(module, inputs, **settings)
            self._journal.add("graph")
            if ending := dynamo.graph_break():
                self._journal.add("break", ending.source, ending.reason.strip().partition("\n")[0])
            return compiled

        return self._backends.setdefault(ours, watched)
