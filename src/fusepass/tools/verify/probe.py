"""Calls inside a running graph that record a site's inputs, and check the site once its result is there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusepass._torch import compiler, fake_tensor, pytree
from fusepass._torch.precision import autocast_dtype, torch_precision
from fusepass.backend.handover import compile_fused
from fusepass.graph.trace.sharding import is_distributed
from fusepass.options import Options
from fusepass.report import Site, logger
from fusepass.tools.measure import median_ms
from fusepass.tools.verify.comparison import Check, Input, Overwritten, Runner, compare, floor_of
from fusepass.tools.verify.subgraph import Autocast, Subgraph


class Timed(NamedTuple):
    """A fused site as it is run, and on a GPU its time and inductor's."""

    fused: Callable[..., Any]
    ms: float | None = None
    inductor_ms: float | None = None


class Probe:
    """Checks one site each time that its graph runs, and keeps the worst `check`. The graph keeps eager's values."""

    def __init__(self, site: Site, subgraph: Subgraph, options: Options, timed: dict[Any, Timed]) -> None:
        self.check, self._badness = Check(site, None, "it never ran"), (-1, 0.0)
        self._site, self._subgraph, self._options, self._timed = site, subgraph, options, timed
        self._device = subgraph.root.device
        self._forget()

    def _forget(self) -> None:
        """Drops what was recorded in one run."""
        self._inputs: dict[int, Input] = {}  # by the id of the original
        self._given: dict[fx.Node, Any] = {}
        self._modes: dict[fx.Node, Autocast] = {}

    def attach(self) -> None:
        """Inserts a call before each of the site's nodes, and one after the last."""
        subgraph = self._subgraph
        subgraph.legal.fusion.root.sizes.guard()
        if any(map(is_distributed, subgraph.nodes)):
            self.check = Check(self._site, None, "it runs on DTensors: verify the model before sharding it")
            return
        if any(op.name in ("native_dropout", "bernoulli") for op in subgraph.legal.covered):
            self.check = Check(self._site, None, "its dropout is not eager's: verify the model in eval mode")
            return
        inside = set(subgraph.nodes)
        for node in subgraph.nodes:
            outside = [source for source in node.all_input_nodes if source not in inside]
            _insert_call(node, partial(self._before, node, outside), outside)
        outside = [source for source in (*subgraph.operands, *subgraph.results) if source not in inside]
        _insert_call(subgraph.nodes[-1].next, partial(self._after, outside), outside, subgraph.results)

    def _before(self, node: fx.Node, sources: list[fx.Node], values: list[Any]) -> None:
        if node is self._subgraph.nodes[0]:
            self._forget()
        self._modes[node] = autocast_dtype(self._device)
        self._record(sources, values)

    def _record(self, sources: list[fx.Node], values: list[Any]) -> None:
        """Notes the values of these outside nodes. A tensor is copied when it is first read."""

        def recorded(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) not in self._inputs:
                self._inputs[id(leaf)] = Input(leaf, len(self._inputs))
            return self._inputs[id(leaf)] if isinstance(leaf, Tensor) else leaf

        with _isolated(self._device.type):
            self._given.update(zip(sources, pytree.tree_map(recorded, values), strict=True))

    def _after(self, sources: list[fx.Node], values: list[Any], results: list[Tensor]) -> None:
        self._record(sources, values)
        with _isolated(self._device.type):
            try:
                check, excess = self._checked(results)
            except torch.OutOfMemoryError:
                check, excess = Check(self._site, None, "the GPU ran out of memory: try smaller inputs"), 0.0
            except Overwritten as error:
                check, excess = Check(self._site, False, str(error)), 0.0
            except Exception as error:
                logger.debug("a check failed", exc_info=True)
                check, excess = Check(self._site, False, f"running it raised {error!r}"), 0.0
        badness = (True, None, False).index(check.passed), excess
        if badness > self._badness:
            self.check, self._badness = check, badness
        self._forget()

    def _checked(self, results: list[Tensor]) -> tuple[Check, float]:
        """The check of the run that was recorded, and its error over its bound."""
        subgraph, given, modes = self._subgraph, self._given, self._modes
        eager, fused = subgraph.eager(given, modes), subgraph.fused(given, modes)
        differentiates = any(result.requires_grad for result in results) and subgraph.root.op.grad_enabled
        runner = Runner(list(self._inputs.values()), eager, differentiates)
        timed = self._time(runner, eager, fused) if self._device.type == "cuda" else Timed(fused)
        without_autocast = subgraph.eager(given, dict.fromkeys(modes))
        truths = runner.run(without_autocast, results, in_float64=True)
        theirs, ours = runner.run(eager, results), runner.run(timed.fused, results)
        floor = floor_of([subgraph.legal.fusion.dtype, results[0].dtype], self._options.precision or torch_precision())
        check, excess = compare(self._site, results, truths, theirs, ours, floor)
        return replace(check, ms=timed.ms, inductor_ms=timed.inductor_ms), excess

    def _time(self, runner: Runner, eager: fx.GraphModule, fused: fx.GraphModule) -> Timed:
        """Compiles and times both graphs, once for all equal layers. Inductor gets copies, since it edits them."""
        layouts = ((i.copy.shape, i.copy.stride(), i.copy.dtype, i.copy.device, i.requires_grad) for i in runner.inputs)
        key = eager.code, fused.code, runner.differentiates, *layouts
        if key not in self._timed:
            with torch.set_grad_enabled(runner.differentiates), torch.cuda.device(self._device):
                inductor = compiler.inductor(None, {})
                ours = compile_fused(deepcopy(fused), runner.arguments(runner.leaves()), inductor, self._options)
                theirs = compiler.inductor(None, {})(deepcopy(eager), runner.arguments(runner.leaves()))
                self._timed[key] = Timed(ours, median_ms(runner.step(ours)), median_ms(runner.step(theirs)))
        return self._timed[key]


def _insert_call(before: fx.Node, callback: Callable[..., None], *args: list[fx.Node]) -> None:
    def probe(*values: list[Any]) -> None:  # a node's target needs a name
        callback(*values)

    with before.graph.inserting_before(before):
        before.graph.call_function(probe, args)


@contextmanager
def _isolated(device_type: str) -> Iterator[None]:
    """Leaves the modes and hooks that the model runs under, which would change what we compute or count it."""
    with (
        fake_tensor.unfaked(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device_type, enabled=False, cache_enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield
