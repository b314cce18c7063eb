"""The call of a compiled block. Its own hooks run eagerly, and its `forward` runs as a graph that its kind shares.

A block with `needs` is traced as one graph, and only runs if those sites fuse. So its unchunked code never runs without
the kernels that make the chunks needless. Otherwise it gets the caller's own arguments, and runs eagerly.
"""

import functools
import math
import threading
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fusepass._torch import dynamo, modules, pytree
from fusepass.backend.blocks.discovery import switches_of
from fusepass.backend.blocks.switches import Switches, parameter_names
from fusepass.backend.retracing import expect_package_probes
from fusepass.backend.scope import BlockScope, TooFewSites, current_block
from fusepass.report import BLOCK, Site, definition_of, publish

# For the table's blocks. The first keeps a seed's meaning, since some draw a dropout mask even in evaluation. The others
# shorten the compilation.
_INDUCTOR_OPTIONS = {"fallback_random": True, "triton.autotune_pointwise": False, "pattern_matcher": False}
_ABSENT = object()


def _traced(forward: Any, args: Any, kwargs: Any, writes: tuple[str | None, ...], adds: bool) -> Any:
    """What Dynamo traces: the block's `forward`, and the writes in place that its caller asked for."""
    result = forward(*args, **kwargs)
    if not writes:
        return result
    results = list(result) if isinstance(result, tuple) else [result]
    for at, name in enumerate(writes):
        if name:
            results[at] = kwargs[name].copy_(kwargs[name] + results[at] if adds else results[at])
    return tuple(results) if isinstance(result, tuple) else results[0]


class Kind:
    """What equal blocks share: their compiled graphs, and the kinds of call for which there is none."""

    def __init__(
        self, cls: type[nn.Module], switches: Switches | None, backend: Any, options: Mapping[str, Any]
    ) -> None:
        self.name, self.source = cls.__name__, definition_of(cls.forward)
        self.switches = switches or Switches()
        self.parameters = parameter_names(cls)
        self.arguments = self._arguments()
        self.declined: set[tuple[Any, ...]] = set()  # by `_situation`
        self.copies_results = bool(options.get("triton.cudagraphs"))  # the next block's replay would overwrite them
        whole = bool(self.switches.needs)
        if whole:
            expect_package_probes()
        # Dynamo keeps its graphs, and counts them against its limit, for each code object.
        function = FunctionType(_traced.__code__.replace(co_name=self.name), globals())
        options = {**(_INDUCTOR_OPTIONS if switches else {}), **options}
        self.compiled = torch.compile(function, backend=backend, options=options, dynamic=True, fullgraph=whole)
        self.settings = dynamo.settings_for_blocks(may_run_eagerly=not whole)

    def _arguments(self) -> dict[str, Any]:
        """The values that replace the caller's."""
        entry = self.switches
        newer = {name: value for name, value in entry.newer_arguments.items() if name in self.parameters}
        flags = {entry.in_place_flag: False, entry.kept_chunks: None}
        return {**entry.arguments, **newer, **{name: value for name, value in flags.items() if name}}


class CompiledBlock:
    """Takes the place of one block's `__call__`. The module holds nothing else of fusepass between calls."""

    def __init__(self, block: nn.Module, kind: Kind) -> None:
        self._block, self._kind, self.__wrapped__ = block, kind, kind.compiled
        self._untraced_call = torch.compiler.disable(self._call)
        self._lock = threading.RLock()  # a call changes the module's attributes while it lasts
        self._attributes = [
            (vars(part), name, MethodType(value, part) if isinstance(value, FunctionType) else value)
            for part in block.modules()
            if (entry := switches_of(part)) and not entry.missing(part)
            for name, value in entry.attributes.items()
        ]
        switched = [f"{name}={value!r}" for name, value in kind.arguments.items()] + _described(block)
        site = Site(BLOCK, kind.source, None, f"{kind.name}: {', '.join(switched)}") if switched else None
        self._scope = BlockScope(kind.name, kind.switches.needs, site)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a caller is being traced, which takes the block as it is
            return modules.call_with_hooks(self._block, args, kwargs)
        return self._untraced_call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            forward = functools.partial(self._forward, self._block.forward)
            with _Assigned([(vars(self._block), "forward", forward)]):
                return modules.call_with_hooks(self._block, args, kwargs)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the plain path compiled, or else the model's own."""
        kind, entry = self._kind, self._kind.switches
        if not kind.arguments and not entry.needs:
            return self._run(forward, args, kwargs, (), False)
        named = dict(zip(kind.parameters, args, strict=False), **kwargs)
        if not _is_one_chunk(named, entry.kept_chunks) or (kind.declined and self._situation(named) in kind.declined):
            return forward(*args, **kwargs)
        writes = entry.writes if entry.in_place_flag and named.get(entry.in_place_flag) else ()
        adds = bool(writes and entry.residual_flag and named.get(entry.residual_flag))
        try:
            return self._run(forward, (), named | kind.arguments, writes, adds)
        except dynamo.compile_errors() as error:
            if not entry.needs:
                raise
            reason = _reason(error)
        result = forward(*args, **kwargs)  # first, since the fault may be the caller's
        kind.declined.add(self._situation(named))
        publish([Site(BLOCK, kind.source, f"{kind.name} keeps its own path, since {reason}")])
        return result

    def _run(self, *arguments: Any) -> Any:
        """Calls the kind's compiled `_traced`."""
        token = current_block.set(self._scope)
        try:
            with self._kind.settings(), _Assigned(self._attributes):
                result = self._kind.compiled(*arguments)
        finally:
            current_block.reset(token)
        return pytree.tree_map_only(Tensor, Tensor.clone, result) if self._kind.copies_results else result

    def _situation(self, named: Mapping[str, Any]) -> tuple[Any, ...]:
        """What may decide whether a call's sites fuse. Of the sizes, only a 0 or a 1 can."""
        tensors = [value for value in named.values() if isinstance(value, Tensor)]
        layouts = [(x.device, x.dtype, *(min(size, 2) for size in x.shape)) for x in tensors]
        autocast = [torch.get_autocast_dtype(x.device.type) for x in tensors[:1] if _is_autocast(x)]
        return self._block.training, torch.is_grad_enabled(), *autocast, *layouts


def _is_autocast(tensor: Tensor) -> bool:
    return torch.amp.is_autocast_available(tensor.device.type) and torch.is_autocast_enabled(tensor.device.type)


def _is_one_chunk(named: Mapping[str, Any], chunk_size: str | None) -> bool:
    """Whether the argument of this name, if any, leaves the rows of every tensor in one piece."""
    size = chunk_size and named.get(chunk_size)
    return not size or all(math.prod(x.shape[:-2]) <= size for x in named.values() if isinstance(x, Tensor))


def _described(block: nn.Module) -> list[str]:
    """The report's words for the attributes that are switched in a block."""
    words = (
        f"{type(part).__name__}.{name}" + (" in plain PyTorch" if isinstance(value, FunctionType) else f"={value!r}")
        for part in block.modules()
        if (entry := switches_of(part)) and not entry.missing(part)
        for name, value in entry.attributes.items()
    )
    return list(dict.fromkeys(words))


def _reason(error: Exception) -> str:
    """Why a block's plain path was not compiled."""
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, TooFewSites):
        return str(cause)
    return "it does not compile as one graph: " + (str(cause).strip().partition("\n")[0] or type(cause).__name__)


class _Assigned:
    """A context in which modules' attributes have other values. Each is given as `(vars(module), name, value)`."""

    def __init__(self, assignments: list[tuple[dict[str, Any], str, Any]]) -> None:
        self._assignments = assignments

    def __enter__(self) -> None:
        self._earlier = [attributes.get(name, _ABSENT) for attributes, name, _ in self._assignments]
        for attributes, name, value in self._assignments:
            attributes[name] = value

    def __exit__(self, *error: object) -> None:
        for (attributes, name, _), earlier in zip(self._assignments, self._earlier, strict=True):
            if earlier is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = earlier
