"""Spreads a benchmark's cases over processes. They compile side by side, and then take turns to time their own."""

import multiprocessing
import os
import sys
import time
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch

_WORKER_BYTES = 4 << 30  # of the GPU, on average; the first calls seldom coincide
_RETRIES = 5  # where they do


def worker_count() -> int:
    return max(1, min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // _WORKER_BYTES))


def compiled_apart(model: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """The model compiled with a code object of its own, so that Dynamo has no other case's guards to go through."""

    def call(*args: Any) -> Any:
        return model(*args)

    own = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(own, backend=backend, dynamic=False)


def side_by_side(
    names: Sequence[str], load: Callable[[str], Any], measure: Callable[[str, Any], Any]
) -> dict[str, Any]:
    """`measure(name, load(name))` for each name. Nothing else runs while one is measured.

    A case that raises has its error printed and is left out.
    """
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    count, context = min(worker_count(), len(names)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, mp_context=context) as pool:
        shared = queue, _, _ = manager.Queue(), manager.Barrier(count), manager.Lock()
        for name in [*names, *[None] * count]:
            queue.put(name)
        shares = [pool.submit(_work, load, measure, *shared) for _ in range(count)]
        return {name: row for share in shares for name, row in share.result().items()}


def _work(load: Callable[..., Any], measure: Callable[..., Any], queue: Any, loaded: Any, turn: Any) -> dict[str, Any]:
    """A worker's rows. It compiles from the `queue`, waits at the barrier `loaded`, and times in its `turn`."""
    cases, rows = {}, {}
    try:
        for name in iter(queue.get, None):
            with _attempt(name):
                cases[name] = _once_there_is_room(load, name)
                print(f"compiled {name}", flush=True)
    finally:
        loaded.wait()
    with turn:
        for name in list(cases):
            with _attempt(name):
                rows[name] = measure(name, cases.pop(name))
    return rows


def _once_there_is_room(load: Callable[[str], Any], name: str) -> Any:
    for _ in range(_RETRIES):
        with suppress(torch.OutOfMemoryError):
            return load(name)
        torch.cuda.empty_cache()
        time.sleep(2)
    return load(name)


@contextmanager
def _attempt(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"{name} failed: {error!r}", file=sys.stderr, flush=True)
    torch.cuda.empty_cache()
