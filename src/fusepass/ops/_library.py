"""Registers opaque ops in the `fusepass::` namespace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("fusepass", "DEF")


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`run` is called with its first argument's GPU as the current one.

    `Library.impl` dispatches in a third of `custom_op`'s time.
    """

    def run_on_its_gpu(first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if first.get_device() == torch.cuda.current_device():
            return run(first, *args, **kwargs)
        with torch.cuda.device(first.device):
            return run(first, *args, **kwargs)

    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run_on_its_gpu, "CUDA")
    _LIBRARY.impl(name, run, "CPU")
    torch.library.register_fake(f"fusepass::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.fusepass, name).default
