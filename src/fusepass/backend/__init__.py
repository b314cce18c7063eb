"""The torch.compile backend: rewrite Dynamo's graph, then hand it to inductor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import GraphModule

from fusepass._torch import compiler, symbolic
from fusepass.backend.driver import fuse, has_candidates
from fusepass.backend.fallback import attempt
from fusepass.backend.handover import compile_fused, with_cache_keys
from fusepass.backend.retracing import join_graph
from fusepass.options import Options, parse, resolve
from fusepass.report import Site


class Backend:
    def __init__(self, keywords: dict[str, Any]) -> None:
        self.__name__ = "fusepass"
        self._keywords = keywords
        self._graphing: Any = None  # an inductor that uses CUDA graphs, which torch.compiler.reset() must reach

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        ours, theirs = resolve(self._keywords, options or {})
        inductor = compiler.inductor(mode, theirs)  # a bad mode or option is the caller's error, and no failure of ours
        if inductor.config.get("triton.cudagraphs"):
            self._graphing = inductor
        compiled, split, guards = None, None, len(symbolic.size_guards())

        def work() -> list[Site]:
            nonlocal compiled, split
            split = join_graph(module, has_candidates)
            sites = fuse(module, ours)
            if any(site.reason is None for site in sites):
                for_fused = with_cache_keys(compiler.inductor(mode, theirs), module, guards)
                compiled = compile_fused(module, example_inputs, for_fused, ours, split)
            return sites

        outcome = attempt(module, work)
        if compiled is None or outcome.failure:
            with_cache_keys(inductor, module, guards)
            compiled = split(inductor, module, example_inputs) if split else inductor(module, example_inputs)
        outcome.publish()
        return compiled

    def reset(self) -> None:
        (self._graphing or compiler.inductor(None, {})).reset()


def options_for(backend: Any, given: dict[str, Any] | None) -> Options:
    """What a graph would be compiled with by `torch.compile(backend=backend, options=given)`, were that fusepass."""
    return resolve(backend._keywords if isinstance(backend, Backend) else {}, given or {})[0]


def make_backend(
    *,
    disable: Iterable[str] | None = None,
    precision: str | None = None,
    force: bool | None = None,
    interpret: bool | None = None,
    **unknown: object,
) -> Callable[..., Any]:
    """A backend for `torch.compile` with these options set, which leaves `mode=` free.

    An option left at None takes its `FUSEPASS_*` variable, or else its default. Any other keyword is a ValueError.
    """
    given = {"disable": disable, "precision": precision, "force": force, "interpret": interpret}
    return Backend(parse({**given, **unknown}))


default_backend = Backend({})
