"""DTensor, and the optimizer with which Dynamo cuts a graph for DDP."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from fusepass._torch.dynamo import current_tracer


def dtensor_type() -> Any:
    """Without importing it, which takes a second. Until something has, this is a class that nothing belongs to."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own tensor on this rank, and any other tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, dtensor_type()) else tensor  # type: ignore[attr-defined]


def ddp_splitter(module: torch.fx.GraphModule) -> Any:
    """The DDPOptimizer that has cut `module` out of a frame's graph, if one has. It serves that frame alone."""
    is_piece = getattr(getattr(module, "compile_subgraph_reason", None), "reason", "").startswith("DDPOptimizer")
    return getattr(current_tracer().output.compiler_fn, "__self__", None) if is_piece and current_tracer() else None


def take_over_split(splitter: Any) -> Callable[..., Any]:
    """Stops it from splitting, and gives a function of a compiler, a graph and its inputs that does."""
    sizes = {name: getattr(splitter, name) for name in ("bucket_bytes_cap", "first_bucket_cap")}
    splitter.bucket_bytes_cap = splitter.first_bucket_cap = sys.maxsize
    add_param_args = type(splitter).add_param_args

    class Splitter(type(splitter)):  # type: ignore[misc]
        def add_param_args(self, bucket: Any, node: torch.fx.Node) -> None:
            """Our ops take their parameters in lists."""
            add_param_args(self, bucket, SimpleNamespace(args=node.all_input_nodes))

    return lambda compiler, *graph: Splitter(backend_compile_fn=compiler, **sizes).compile_fn(*graph)
