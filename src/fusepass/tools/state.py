"""Puts a model, its arguments and the random state back as they were before a trial run."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fusepass._torch import autograd, distributed, fake_tensor, pytree
from fusepass._torch.strides import same_bytes
from fusepass.tools.reach import slots


def off_the_graph(arguments: Any) -> Any:
    """With copies of the tensors that have a history: a write or a backward would change that beyond repair."""
    tracked = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor) and not leaf.is_leaf]
    copies = {id(tensor): tensor.detach().requires_grad_().clone() for tensor in tracked}
    return pytree.tree_map(lambda leaf: copies.get(id(leaf), leaf), arguments) if copies else arguments


@contextmanager
def preserved(items: list[Any]) -> Iterator[None]:
    """Copies of GPU tensors wait on the host."""
    with ExitStack() as stack:
        devices = {item.device.index for item in items if isinstance(item, Tensor) and item.is_cuda}
        devices |= {torch.cuda.current_device()} if torch.cuda.is_initialized() else set()
        stack.enter_context(torch.random.fork_rng(devices=devices))
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.callback(torch.clear_autocast_cache)
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        for item in items:
            for call in _restoring_calls(item):
                stack.callback(*call)
        yield


def _restoring_calls(item: Any) -> Iterator[tuple[Any, ...]]:
    """Functions, each with its arguments."""
    if isinstance(item, Tensor):
        yield (_tensor_restorer(item),)
    elif isinstance(item, torch.Generator | numpy.random.RandomState):
        yield item.set_state, item.get_state()
    elif isinstance(item, numpy.random.Generator):
        yield setattr, item.bit_generator, "state", item.bit_generator.state
    elif type(item) is random.Random:
        yield item.setstate, item.getstate()
    elif type(item) is numpy.ndarray and item.flags.writeable:
        yield numpy.copyto, item, item.copy()
    elif isinstance(item, dict | list | set | deque) and not _is_sharded_parameters(item):
        yield _refill, item, _entries(item)
    yield from ((member.__set__, item, value) for member, value in slots(item).items())


def _is_sharded_parameters(item: Any) -> bool:
    """FSDP swaps these itself, and keeps track of it."""
    values = item.values() if isinstance(item, dict) else ()
    return any(isinstance(value, distributed.dtensor_type()) and isinstance(value, nn.Parameter) for value in values)


def _entries(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, entries: list[Any]) -> None:
    if list(map(id, _entries(container))) == list(map(id, entries)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(entries[::2], entries[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(entries)


def _tensor_restorer(tensor: Tensor) -> Callable[[], None]:
    if is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided or tensor.is_quantized:
        return lambda: None
    data, trained = distributed.local_shard(tensor).detach(), tensor.requires_grad
    gradient = tensor.grad if tensor.is_leaf else None
    memory = data[tuple(slice(None if stride else 1) for stride in data.stride())]
    copy = memory.to("cpu", copy=True) if memory.untyped_storage().size() else None
    version = None if memory.is_inference() else autograd.version(memory)

    def restore() -> None:
        with torch.inference_mode(version is None):
            if fake_tensor.is_real(tensor) and (tensor.dtype, tensor.device) == (data.dtype, data.device):
                if not tensor.is_set_to(data):
                    tensor.data = data
                if tensor.is_leaf and tensor.requires_grad != trained:
                    tensor.requires_grad_(trained)
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient
            if copy is not None and not same_bytes(memory.cpu(), copy):
                memory.copy_(copy)
        if version is not None:  # a backward that is still to come may have saved it
            autograd.set_version(memory, version)

    return restore
