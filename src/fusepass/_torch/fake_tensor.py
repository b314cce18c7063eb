"""Fake tensors, and how to tell them from real and from transformed ones."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from fusepass._torch.symbolic import evaluated, hint


@contextmanager
def faking(fake_mode: Any) -> Iterator[None]:
    """Runs torch calls on fake tensors without leaving a guard or a pending symbol behind.

    Nor do saved-tensor hooks see them: activation checkpointing around a first call would count them.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing

    with ExitStack() as stack:
        stack.enter_context(fake_mode)
        stack.enter_context(_disable_saved_tensors_hooks_during_tracing())
        stack.enter_context(enable_python_dispatcher())
        if fake_mode.shape_env is not None:
            stack.enter_context(fake_mode.shape_env.suppress_guards())
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def unfaked() -> AbstractContextManager[Any]:
    """Inside `faking`, runs torch calls on real tensors."""
    return _disable_current_modes()


def known_number(tensor: torch.Tensor) -> Any:
    """The one element of a constant that is being lifted into a fake graph; None if it has more, or is unknown."""
    real = tensor.constant if isinstance(tensor, FakeTensor) else tensor
    with unfaked():
        return real.item() if real is not None and real.numel() == 1 and real.is_cpu else None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary fake tensor: strided, of no subclass, and inside no transform."""
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not is_transformed(tensor)


def has_subclass(types: Iterable[type]) -> bool:
    """Whether a tensor subclass is among the types that a dispatch mode is given."""
    return any(kind is not FakeTensor for kind in types)


def is_real(tensor: torch.Tensor) -> bool:
    """Whether ops on it run, and are not being traced."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()


def has_address(tensor: torch.Tensor) -> bool:
    """Whether `data_ptr` can be called. A traced or batched tensor has no address."""
    return is_real(tensor) and torch._C._has_storage(tensor)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it lives inside vmap, grad or another of torch.func's transforms."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def storage_key(tensor: torch.Tensor) -> int:
    """A number that a fake tensor shares with its views. One that is not plain has a number of its own."""
    return tensor.untyped_storage()._cdata if is_plain(tensor) else id(tensor)


def outline(value: Any) -> str:
    """A nested value as text, with the dtypes and layouts of its tensors, and each symbol at its present value."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.dtype, *map(hint, (leaf.storage_offset(), *leaf.shape, *leaf.stride()))
        return hint(leaf)

    return str(tree_map(plain, value))


def as_meta(value: Any, resize: Callable[[int], int]) -> Any:
    """A nested value with meta tensors for its fake ones, and each symbol at `resize` of its present value."""

    def plain(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return evaluated(leaf, resize)
        memory = torch.empty(0, dtype=leaf.dtype, device="meta")
        layout = tree_map(plain, (leaf.storage_offset(), list(leaf.shape), list(leaf.stride())))
        return memory.set_(memory.untyped_storage(), *layout)

    return tree_map(plain, value)
