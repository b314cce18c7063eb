"""DTensor, and the optimizer with which Dynamo cuts a graph for DDP."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from fusepass._torch.dynamo import current_tracer


def dtensor_type() -> Any:
    """The DTensor class, for `isinstance`, or () until something has imported it. Importing it takes a second."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own tensor on this rank, and any other tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, dtensor_type()) else tensor  # type: ignore[attr-defined]


def ddp_splitter(module: torch.fx.GraphModule) -> Any:
    """The DDPOptimizer that has cut `module` out of a frame's graph, if one has. It serves that frame alone."""
    is_piece = getattr(getattr(module, "compile_subgraph_reason", None), "reason", "").startswith("DDPOptimizer")
    return getattr(current_tracer().output.compiler_fn, "__self__", None) if is_piece and current_tracer() else None


def take_over_split(splitter: Any) -> Callable[..., Any]:
    """Stops a DDPOptimizer from splitting, and gives `split(compiler, graph, inputs)`, which does it later.

    A cut may fall inside a site. At DDP's default bucket size, 16 of Boltz-2's Pairformer layers are cut into 9 pieces,
    and without this one of their 32 triangle multiplications fuses only from its product on.
    """
    sizes = {name: getattr(splitter, name) for name in ("bucket_bytes_cap", "first_bucket_cap")}
    splitter.bucket_bytes_cap = splitter.first_bucket_cap = sys.maxsize
    add_param_args = type(splitter).add_param_args

    class Splitter(type(splitter)):  # type: ignore[misc]
        def add_param_args(self, bucket: Any, node: torch.fx.Node) -> None:
            """Our ops take their parameters in lists."""
            add_param_args(self, bucket, SimpleNamespace(args=node.all_input_nodes))

    return lambda compiler, *graph: Splitter(backend_compile_fn=compiler, **sizes).compile_fn(*graph)
