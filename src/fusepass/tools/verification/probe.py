"""Calls inside a running graph that collect a site's inputs, and have it checked once its result is there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fusepass._torch import compiler, fake_tensor, pytree
from fusepass._torch.precision import torch_precision
from fusepass.backend.handover import compile_fused
from fusepass.graph.trace.sharding import is_distributed
from fusepass.options import Options
from fusepass.report import Site, logger
from fusepass.tools.measure import median_ms
from fusepass.tools.verification.comparison import Inputs, Overwritten, compare, floor_of
from fusepass.tools.verification.region import Autocast, Region, Slot
from fusepass.tools.verification.results import Check

Compiled = dict[Any, tuple[Callable[..., Any], float, float]]  # a fused site, its time and inductor's


class Probe:
    """The graph goes on with eager's values. If it runs again, so does the check, and the worst is kept."""

    def __init__(self, site: Site, region: Region, options: Options, compiled: Compiled) -> None:
        self.check = Check(site, None, "it never ran")
        self._region, self._options, self._compiled = region, options, compiled
        self._badness = (-1, 0.0)
        self._reset()

    def _reset(self) -> None:
        self._inputs = Inputs()
        self._slots: dict[int, tuple[Tensor, Slot]] = {}  # by id; holding the tensor keeps its id taken
        self._given: dict[fx.Node, Any] = {}
        self._modes: dict[fx.Node, Autocast] = {}

    def attach(self) -> None:
        region = self._region
        region.legal.fusion.root.sizes.guard()
        if any(map(is_distributed, region.nodes)):
            self.check = replace(self.check, note="it runs on DTensors: verify the model before sharding it")
            return
        if any(op.name in ("native_dropout", "bernoulli") for op in region.legal.covered):
            self.check = replace(self.check, note="its dropout is not eager's: verify the model in eval mode")
            return
        inside, last = set(region.nodes), region.nodes[-1]
        for node in region.nodes:
            outside = [source for source in node.all_input_nodes if source not in inside]
            _insert(node, partial(self._before, node, outside), outside)
        operands = [source for source, _ in region.sources.values()]
        outside = [source for source in (*operands, *region.results) if source not in inside]
        _insert(last.next, partial(self._after, outside), outside, region.results)

    def _before(self, node: fx.Node, sources: list[fx.Node], values: list[Any]) -> None:
        if node is self._region.nodes[0]:
            self._reset()
        device = self._region.root.device.type
        self._modes[node] = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        self._collect(sources, values)

    def _collect(self, sources: list[fx.Node], values: list[Any]) -> None:
        def slot(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) not in self._slots:
                self._slots[id(leaf)] = leaf, Slot(self._inputs.add(leaf))
            return self._slots[id(leaf)][1] if isinstance(leaf, Tensor) else leaf

        with _apart(self._region.root.device.type):
            self._given |= {source: pytree.tree_map(slot, value) for source, value in zip(sources, values, strict=True)}

    def _after(self, sources: list[fx.Node], values: list[Any], results: list[Tensor]) -> None:
        self._collect(sources, values)
        with _apart(self._region.root.device.type):
            try:
                check, excess = self._checked(results)
            except torch.OutOfMemoryError:
                check, excess = Check(self.check.site, None, "the GPU ran out of memory: try smaller inputs"), 0.0
            except Overwritten as error:
                check, excess = Check(self.check.site, False, str(error)), 0.0
            except Exception as error:
                logger.debug("a check failed", exc_info=True)
                check, excess = Check(self.check.site, False, f"running it raised {error!r}"), 0.0
        badness = (True, None, False).index(check.passed), excess
        if badness > self._badness:
            self.check, self._badness = check, badness
        self._reset()

    def _checked(self, results: list[Tensor]) -> tuple[Check, float]:
        region, inputs, count = self._region, self._inputs, len(self._slots)
        inputs.differentiates = any(result.requires_grad for result in results) and region.root.op.grad_enabled
        eager, fused = (build(self._given, count, self._modes) for build in (region.eager, region.fused))
        wide = region.eager(self._given, count, dict.fromkeys(self._modes))
        inputs.learn_writes(eager)
        runner, ms, inductor_ms = (
            self._timed(eager, fused) if region.root.device.type == "cuda" else (fused, None, None)
        )
        floor = floor_of([region.legal.fusion.dtype, results[0].dtype], self._options.precision or torch_precision())
        check, excess = compare(self.check.site, inputs, results, eager, runner, wide, floor)
        return replace(check, ms=ms, inductor_ms=inductor_ms), excess

    def _timed(self, eager: fx.GraphModule, fused: fx.GraphModule) -> tuple[Callable[..., Any], float, float]:
        """Equal layers are compiled and timed once."""
        inputs = self._inputs
        key = eager.code, fused.code, inputs.signature()
        if key not in self._compiled:
            with torch.set_grad_enabled(inputs.differentiates), torch.cuda.device(self._region.root.device):
                ours = compile_fused(_copy(fused), inputs.arguments(), compiler.inductor(None, {}), self._options)
                theirs = compiler.inductor(None, {})(_copy(eager), inputs.arguments())
                self._compiled[key] = ours, median_ms(inputs.step(ours)), median_ms(inputs.step(theirs))
        return self._compiled[key]


def _copy(module: fx.GraphModule) -> fx.GraphModule:
    """Inductor edits what it is given."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule({}, graph)


def _insert(before: fx.Node, callback: Callable[..., None], *args: list[fx.Node]) -> None:
    def probe(*values: list[Any]) -> None:  # a node's target needs a name
        callback(*values)

    with before.graph.inserting_before(before):
        before.graph.call_function(probe, args)


@contextmanager
def _apart(device_type: str) -> Iterator[None]:
    """From the modes and hooks that the model runs under, which would change what we compute or count it."""
    with ExitStack() as stack:
        stack.enter_context(fake_tensor.unfaked())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device_type, enabled=False, cache_enabled=False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        yield
