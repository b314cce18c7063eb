"""The torch.compile backend: rewrite Dynamo's graph, then hand it to inductor.

retracing.py   has Dynamo trace a frame again where it has cut the graph without need
driver.py      runs the patterns, decides each site and rewrites the graph
handover.py    compiles the result with inductor
fallback.py    is around those three: after any failure, inductor gets the original graph
blocks/        compiles a model block by block, with this backend
scope.py       is what such a block asks of the backend
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import GraphModule

from fusepass._torch import compiler, symbolic
from fusepass.backend.driver import fuse
from fusepass.backend.fallback import attempt
from fusepass.backend.handover import compile_fused, needs_gradients, with_cache_keys
from fusepass.backend.retracing import join_graph
from fusepass.backend.scope import current_block
from fusepass.ops._first_order import first_order_graph
from fusepass.options import Options, parse, resolve
from fusepass.report import Site


class Backend:
    """What torch.compile calls with each graph. `keywords` are the parsed options of `make_backend`."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self.__name__ = "fusepass"
        self._keywords = keywords
        self._with_cuda_graphs: Any = None  # the latest such inductor, which torch.compiler.reset() must reach

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        our_options, inductor_options = resolve(self._keywords, options or {})
        inductor = compiler.inductor(mode, inductor_options)  # outside `attempt`: a bad mode is the caller's error
        if inductor.config.get("triton.cudagraphs"):
            self._with_cuda_graphs = inductor
        compiler.prepare_for_gpu(example_inputs)
        earlier_guards = len(symbolic.size_guards())
        compiled = split = None

        def work() -> list[Site]:
            nonlocal compiled, split
            split = join_graph(module)
            sites = fuse(module, our_options)
            if any(site.reason is None for site in sites):
                for_fused = with_cache_keys(compiler.inductor(mode, inductor_options), module, earlier_guards)
                compiled = compile_fused(module, example_inputs, for_fused, our_options, split)
            return sites

        outcome = attempt(module, work)
        if compiled is None or outcome.failure:
            with_cache_keys(inductor, module, earlier_guards)
            block_trains = current_block.get() and needs_gradients(module, example_inputs)
            compiled = split(inductor, module, example_inputs) if split else inductor(module, example_inputs)
            if block_trains:  # it stands in for eager code, whose second derivative is right
                compiled = first_order_graph(compiled)
        outcome.publish()
        return compiled

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`. It lets inductor free its CUDA graphs."""
        (self._with_cuda_graphs or compiler.inductor(None, {})).reset()


def options_for(backend: Any, given: dict[str, Any] | None) -> Options:
    """The options that `torch.compile(backend=backend, options=given)` would use, if that backend were fusepass."""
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
