"""The graphs that a kind of block shares, and the calls for which it has none.

A block is first traced as one graph, so that nothing of it has run if that fails. It then takes its own path: eagerly,
with the caller's arguments. Only a block without `needs` may instead run in pieces, between Dynamo's graph breaks. So
unchunked code never runs without the kernels that make the chunks needless.
"""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fusepass._torch import compiler, fake_tensor, modules, steering
from fusepass._torch.precision import autocast_dtype
from fusepass.backend import Backend
from fusepass.backend.blocks.switches import PlainCall, Switchboard, Switches
from fusepass.backend.retracing import expect_package_probes
from fusepass.backend.scope import BlockScope, TooFewSites, current_block
from fusepass.graph.refusal import FallbackWarning
from fusepass.report import BLOCK, Site, definition_of, logger, publish

# For the table's blocks. The first keeps a seed's meaning, since some draw a dropout mask even in evaluation. The
# others shorten the compilation.
_INDUCTOR_OPTIONS = {"fallback_random": True, "triton.autotune_pointwise": False, "pattern_matcher": False}


class BlockBackend(Backend):
    """Copies the results of a CUDA graph, which the next block's replay would overwrite. A KV cache keeps some."""

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        compiled = super().__call__(module, example_inputs, **settings)
        if not settings.get("options", {}).get("triton.cudagraphs"):
            return compiled

        def copying(*inputs: Any) -> list[Any]:
            given = {fake_tensor.storage_key(x) for x in inputs if isinstance(x, Tensor)}
            results = compiled(*inputs)
            return [
                x.clone() if isinstance(x, Tensor) and fake_tensor.storage_key(x) not in given else x for x in results
            ]

        return copying


class NotCompiled(Exception):
    """There is no graph for a call, and nothing of it has run."""


def _traced(forward: Any, args: Any, kwargs: Any, targets: Any, adds: bool, whole: bool) -> Any:
    """What Dynamo traces: the block's `forward`, and the writes in place that its caller asked for."""
    if whole and not torch.compiler.is_dynamo_compiling():
        raise NotCompiled
    result = forward(*args, **kwargs)
    if not targets:
        return result
    results = [result] if isinstance(result, Tensor) else list(result)
    for at, target in enumerate(targets):
        if target is not None:
            results[at] = target.copy_(target + results[at] if adds else results[at])
    if isinstance(result, Tensor):
        return results[0]
    return type(result)(*results) if hasattr(result, "_fields") else type(result)(results)


@dataclass
class _History:
    """What a kind's compilations with one backend have come to."""

    in_pieces: dict[Hashable, bool] = field(default_factory=dict)  # for each situation that has failed as one graph
    graphs: Counter[Hashable] = field(default_factory=Counter)  # for each frame's code and situation
    told: set[str] = field(default_factory=set)


class Kind:
    """What equal blocks share."""

    def __init__(
        self, cls: type[nn.Module], switches: Switches | None, backend: Backend, options: Mapping[str, Any]
    ) -> None:
        self.name, self.source = cls.__name__, definition_of(cls.forward)
        self.needs = switches.needs if switches else {}
        self.inference_needs = switches.inference_needs if switches else {}
        self.switchboard = Switchboard(cls, switches or Switches())
        self._histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()
        steering.steer_compilations(_steer)
        if self.needs:
            expect_package_probes()
        options = {**(_INDUCTOR_OPTIONS if switches else {}), **options}
        # Dynamo keeps its graphs, and counts them against its limit, for each code object.
        whole, pieces = (FunctionType(_traced.__code__.replace(co_name=self.name), globals()) for _ in range(2))
        self.code = whole.__code__
        self.whole = torch.compile(whole, backend=backend, options=options)
        self.pieces = torch.compile(pieces, backend=backend, options=options)

    @property
    def history(self) -> _History:
        """The present backend's, so that `explain` and real calls leave each other alone."""
        return self._histories.setdefault(steering.forced_backend() or self, _History())

    def tell(self, reason: str, warn: bool = False) -> None:
        """Reports what has become of some of the kind's calls, once."""
        if reason not in self.history.told:
            self.history.told.add(reason)
            publish([Site(BLOCK, self.source, f"{self.name} {reason}")])
            if warn:
                warnings.warn(f"fusepass: {self.name} {reason}", FallbackWarning, 1)


class Attempt:
    """One call of a block, on its way to a graph."""

    def __init__(self, kind: Kind, block: nn.Module, scope: BlockScope, call: PlainCall) -> None:
        self._kind, self._block, self._scope, self._call = kind, block, scope, call
        self._whole = True
        self._situation: Hashable = None  # set if no graph fits
        self._in_pieces = False
        self._failure: tuple[str, bool] | None = None  # the arguments of `Kind.tell`

    def run(self, forward: Callable[..., Any]) -> Any:
        """Runs `forward` as one graph or in pieces, or raises `NotCompiled`."""
        token = _current_attempt.set(self)
        try:
            try:
                return self._kind.whole(forward, *self._call, True)
            except NotCompiled:
                if not self._in_pieces:
                    raise
            self._whole = False
            return self._kind.pieces(forward, *self._call, False)
        finally:
            _current_attempt.reset(token)

    def conclude(self) -> None:
        """Remembers and reports a failure to compile. Only for a call that has returned, and so was a valid one."""
        if self._failure:
            self._kind.history.in_pieces[self._situation] = self._in_pieces
            self._kind.tell(*self._failure)

    def steer(self, code: CodeType, compile_frame: Callable[[], bool]) -> None:
        """Decides on a frame of this call that has no fitting graph."""
        if not self._whole:
            self._compile(code, compile_frame)
        elif code is not self._kind.code:  # a graph that is running has called torch.compile itself
            compile_frame()
        else:
            self._situation, known = _situation(self._block, self._call), self._kind.history.in_pieces
            if self._situation in known:
                self._in_pieces = known[self._situation]
                return
            if torch.is_grad_enabled() and _has_inner_hooks(self._block):
                reason = "an activation that a hook takes out of a graph would get no gradient"
                self._failure = f"keeps its own path where it has hooks inside and gradients, since {reason}", False
                return
            try:
                self._compile(code, compile_frame)
            except Exception as error:
                logger.debug("%s did not compile as one graph", self._kind.name, exc_info=True)
                self._note(error)

    def _compile(self, code: CodeType, compile_frame: Callable[[], bool]) -> None:
        """Compiles the frame, unless it has reached Dynamo's recompile limit in this situation.

        For all situations together the limit would be too low, since decoding, padding, a batch of one and training
        each double the count. Within one, it bounds the wait where each layer or each call needs another graph.
        """
        graphs, key, limit = self._kind.history.graphs, (id(code), self._situation), steering.recompile_limit()
        if graphs[key] >= limit:
            self._kind.tell(
                f"keeps its own path in some layers or calls, since {limit} graphs do not cover them: TORCH_LOGS="
                f"recompiles shows what varies, and {steering.RECOMPILE_LIMIT} is the limit"
            )
            return
        needs = {**self._scope.needs, **({} if torch.is_grad_enabled() else self._kind.inference_needs)}
        token = current_block.set(self._scope._replace(needs=needs))
        try:
            duck_sizing = "trimul" in self._kind.needs and _has_only_squares(self._block, self._call)
            with steering.settings_for_blocks(self._whole, duck_sizing), without_collections():
                compiler.prepare_for_gpu((*self._call.args, *self._call.kwargs.values()))
                graphs[key] += compile_frame()
        finally:
            current_block.reset(token)

    def _note(self, error: Exception) -> None:
        """Works out what follows from this failure to compile the block as one graph."""
        cause = steering.backend_error(error) or error
        words = str(cause).strip().partition("\n")[0]
        if isinstance(cause, TooFewSites):
            self._failure = f"keeps its own path, since {words}", False
        elif not steering.is_graph_break(error):
            self._failure = f"keeps its own path, since it failed to compile: {type(cause).__name__}: {words}", True
        else:
            self._in_pieces = not self._kind.needs
            outcome = "is compiled in pieces" if self._in_pieces else "keeps its own path"
            self._failure = f"{outcome}, since it has a graph break: {words}", False


_current_attempt: ContextVar[Attempt | None] = ContextVar("current_attempt", default=None)


def _steer(code: CodeType, compile_frame: Callable[[], bool]) -> None:
    if attempt := _current_attempt.get():
        attempt.steer(code, compile_frame)
    else:
        compile_frame()


@contextmanager
def without_collections() -> Iterator[None]:
    """Pauses the garbage collector, which takes a quarter of the time of a symbolic trace and of torch's imports."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _has_only_squares(block: nn.Module, call: PlainCall) -> bool:
    """Whether the sizes of a pair block's call are equal only where they must be: no length is a width or the batch.

    One symbol for them then saves about a fifth of the trace.
    """
    widths = {size for parameter in block.parameters() for size in parameter.shape}
    shapes = (value.shape for value in (*call.args, *call.kwargs.values()) if isinstance(value, Tensor))
    lengths = [Counter(size for size in shape[:-1] if size > 1) for shape in shapes]
    return all(size not in widths and count <= 2 for counts in lengths for size, count in counts.items())


def _has_inner_hooks(block: nn.Module) -> bool:
    return any(modules.has_hooks(part) for child in block.children() for part in child.modules())


def _situation(block: nn.Module, call: PlainCall) -> Hashable:
    """What may decide whether a call compiles and its sites fuse. A failure holds for all calls that agree in this."""
    has_hooks = _has_inner_hooks(block)
    arguments = map(_outline, (*call.args, *call.kwargs.values()))
    return block.training, torch.is_grad_enabled(), has_hooks, bool(call.targets), *call.kwargs, *arguments


def _outline(value: Any) -> object:
    """An argument without its contents. Of a tensor's sizes only a 0 or a 1 counts, as with Dynamo."""
    if not isinstance(value, Tensor) or value.is_nested:
        return value if isinstance(value, bool | str) else type(value)
    return value.device, value.dtype, autocast_dtype(value.device), *(min(size, 2) for size in value.shape)
