"""`explain`: the report that a GPU would give, without compiling a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from fusepass import compat
from fusepass.driver import survey
from fusepass.options import resolve
from fusepass.report import Report, publish, record


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What would fuse on a GPU if `model` were compiled and called with these arguments. It needs no GPU.

    The model runs once, eagerly, in the caller's grad and autocast modes. Its buffers, its tensor arguments
    and the random state are put back afterwards.
    """
    options, _ = resolve({}, {})

    def backend(module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        publish(survey(module, options))
        return module.forward

    buffers = list(model.buffers()) if isinstance(model, torch.nn.Module) else []
    tensors = [leaf for leaf in compat.tree_leaves((args, kwargs, buffers)) if isinstance(leaf, torch.Tensor)]
    with record() as report, _preserved(tensors), compat.throwaway_compilation():
        torch.compile(compat.uncompiled(model), backend=backend, dynamic=False)(*args, **kwargs)
    return report


@contextmanager
def _preserved(tensors: list[torch.Tensor]) -> Iterator[None]:
    dense = [t for t in tensors if t.layout == torch.strided and not (t.is_meta or t.is_nested or is_lazy(t))]
    saved = [(tensor, tensor.detach().clone()) for tensor in dense]
    try:
        with torch.random.fork_rng(devices={tensor.device.index for tensor in tensors if tensor.is_cuda}):
            yield
    finally:
        for tensor, copy in saved:
            if not torch.isclose(tensor, copy, rtol=0, atol=0, equal_nan=True).all():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(copy)
