"""`explain`, the report that a GPU would give, and the trial run that it shares with `verify`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fusepass._torch import dynamo, pytree
from fusepass.backend import options_for
from fusepass.backend.driver import sites_on_a_gpu
from fusepass.backend.fallback import attempt
from fusepass.backend.retracing import join_graph
from fusepass.options import Options
from fusepass.report import Report, Site, record
from fusepass.tools.state import preserved, reachable

Inspector = Callable[[GraphModule, Options], list[Site]]


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What would fuse on a GPU if `model` were compiled and called with these arguments. It needs no GPU.

    The model runs eagerly, in the caller's grad and autocast modes. The model, its arguments and the random
    state are put back afterwards. A model that is compiled already lends its options, and if only parts of it are,
    the report is of those.
    """
    with record() as report:
        trial_run(model, args, kwargs, sites_on_a_gpu)
    return report


def inspecting(inspector: Inspector, options: Options) -> Callable[..., Any]:
    """A backend that shows `inspector` the graphs that fusepass would get, and then runs them eagerly."""

    def backend(module: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        def work() -> list[Site]:
            join_graph(module)
            return inspector(module, options)

        attempt(module, work).publish()
        return module.forward

    return backend


def trial_run(model: Any, args: Any, kwargs: Any, inspector: Inspector) -> None:
    """Calls the model eagerly, shows `inspector` the graphs that Dynamo traces, and undoes the call's effects."""
    if not callable(model):
        raise TypeError(f"the model must be a module or a function, not {type(model).__name__}")
    items = reachable(model, (args, kwargs))
    compiled = (found for found in map(dynamo.backend_of, items) if found[0] is not None)
    backend, settings = next(compiled, (None, {}))
    graphs = []

    def noting(module: GraphModule, options: Options) -> list[Site]:
        graphs.append(module)
        return inspector(module, options)

    def run(function: Callable[..., Any]) -> None:
        given, keywords = _without_history((args, kwargs))
        # The stance is for parts that are compiled already.
        with preserved(items), dynamo.throwaway_compilation(), torch.compiler.set_stance(force_backend=backend):
            function(*given, **keywords)

    backend = inspecting(noting, options_for(backend, settings.get("options")))
    if not dynamo.is_compiled(model) and any(map(dynamo.is_compiled, items)):
        run(model)
    if not graphs:  # it has no compiled part, or calls none
        run(torch.compile(dynamo.uncompiled(model), backend=backend, dynamic=False))


def _without_history(arguments: Any) -> Any:
    """The arguments, with copies of the non-leaf tensors: a write or a backward would spoil their autograd history."""
    tracked = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor) and not leaf.is_leaf]
    copies = {id(tensor): tensor.detach().requires_grad_().clone() for tensor in tracked}
    return pytree.tree_map(lambda leaf: copies.get(id(leaf), leaf), arguments) if copies else arguments
