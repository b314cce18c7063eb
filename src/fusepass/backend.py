"""The torch.compile backend: rewrite Dynamo's graph, then hand it to inductor."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from fusepass import compat
from fusepass.driver import fuse, has_candidates
from fusepass.fallback import attempt
from fusepass.graph.ir import call_name, calls
from fusepass.graph.sharding import is_distributed
from fusepass.ops._first_order import first_order_graph
from fusepass.ops._library import skip_dispatch_in, skip_dispatch_in_inductor
from fusepass.options import Options, parse, resolve
from fusepass.report import Site
from fusepass.retracing import join_graph
from fusepass.strides import relocated

_VIEWS = {"getitem", "squeeze", "unsqueeze", "permute", "size"}
_SDPA = "scaled_dot_product_attention"
_DRAW = {"new_empty", "randint_like", "narrow"}  # of the keys for attention's dropout
_BARE = _VIEWS | {"transpose", "expand", "view", "reshape", "getattr", _SDPA} | _DRAW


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
        inductor = compat.inductor(mode, theirs)  # a bad mode or option is the caller's error, and no failure of ours
        if inductor.config.get("triton.cudagraphs"):
            self._graphing = inductor
        compiled, split, guards = None, None, len(compat.size_guards())

        def work() -> list[Site]:
            nonlocal compiled, split
            split = join_graph(module, has_candidates)
            sites = fuse(module, ours)
            if any(site.reason is None for site in sites):
                for_fused = _with_cache_keys(compat.inductor(mode, theirs), module, guards)
                compiled = compile_fused(module, example_inputs, for_fused, ours, split)
            return sites

        outcome = attempt(module, work)
        if compiled is None or outcome.failure:
            _with_cache_keys(inductor, module, guards)
            compiled = split(inductor, module, example_inputs) if split else inductor(module, example_inputs)
        outcome.publish()
        return compiled

    def reset(self) -> None:
        (self._graphing or compat.inductor(None, {})).reset()


def _with_cache_keys(inductor: Any, module: GraphModule, earlier_guards: int) -> Any:
    if compat.dtensor_type() and any(map(is_distributed, calls(module))):
        # Ranks trace DTensors differently, and on a warm start torch's cache would give one another's graph.
        compat.add_to_cache_key(inductor, "fusepass rank", str(torch.distributed.get_rank()))
    if added := compat.size_guards()[earlier_guards:]:
        # torch's caches would hand them on to a compilation that cannot take them, even to plain inductor's.
        compat.add_to_cache_key(inductor, "fusepass guards", str([guard.expr for guard in added]))
    return inductor


def compile_fused(
    module: GraphModule, inputs: Sequence[Any], inductor: Any, options: Options, split: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Hands over a graph that calls our ops. `inductor` is used up."""
    others = _other_calls(module)
    if not split and _is_bare(others, inputs) and compat.has_default_settings(inductor):
        if all(type(value) in (Tensor, Parameter) for value in inputs if isinstance(value, Tensor)):
            skip_dispatch_in(module)
        return _with_aligned_inputs(module.forward) if _SDPA in others else module.forward
    skip_dispatch_in_inductor()
    compat.add_to_cache_key(inductor, "fusepass", f"{source_hash()} {options}")
    if options.fallback_random:
        # In torch 2.11 this pass moves each draw down to its first user, and a fused op can swap two of them.
        inductor.config.setdefault("reorder_for_locality", False)
    if others <= _VIEWS:
        # Inductor's asserts protect the code that it generates. There is none, and our ops read real strides.
        inductor.config.setdefault("size_asserts", False)
    trains = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
    trains = trains or any(_has_history(compat.example_value(node)) for node in calls(module))
    with compat.keeping_what_our_ops_save():
        compiled = split(inductor, module, inputs) if split else inductor(module, inputs)
    return first_order_graph(compiled) if trains else compiled


def _has_history(value: Any) -> bool:
    return getattr(value, "grad_fn", None) is not None


def _other_calls(module: GraphModule) -> set[str]:
    """The names of the calls that are neither our ops nor arithmetic on sizes."""

    def is_other(node: Node) -> bool:
        ours = isinstance(node.target, compat.OpOverload) and node.target.namespace == "fusepass"
        return not ours and not isinstance(compat.example_value(node), SymInt)

    return {call_name(node) for node in calls(module) if is_other(node)}


def _is_bare(others: set[str], example_inputs: Sequence[Any]) -> bool:
    """Inductor would have nothing to compile, and its wrappers would cost the host more than many kernels take."""
    on_gpu = all(value.is_cuda for value in example_inputs if isinstance(value, Tensor) and value.ndim)
    return on_gpu and others <= _BARE


def _with_aligned_inputs(forward: Callable[..., Any]) -> Callable[..., Any]:
    """cuDNN needs them, and Dynamo does not guard an address. Inductor's wrapper would copy such an input too."""

    def aligned(value: Any) -> Any:
        return relocated(value) if isinstance(value, Tensor) and value.data_ptr() & 15 else value

    return lambda *inputs: forward(*map(aligned, inputs))


def options_for(backend: Any, given: dict[str, Any] | None) -> Options:
    """What a graph would be compiled with by `torch.compile(backend=backend, options=given)`, were that fusepass."""
    return resolve(backend._keywords if isinstance(backend, Backend) else {}, given or {})[0]


@functools.cache
def source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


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
