"""Applies `compile_blocks` to a command's models, and shows on stderr when a block is being compiled."""

import functools
import os
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import nn

import fusepass
from fusepass._torch import dynamo, dynamo_frame, first_calls
from fusepass.backend.blocks import compile_blocks
from fusepass.backend.blocks.discovery import NO_BLOCKS
from fusepass.backend.scope import current_block
from fusepass.graph.refusal import FallbackWarning
from fusepass.tools.journal import Journal

_NOTICEABLE = 1.0  # seconds


class AutoCompiler:
    """Compiles each model that it is given with these options of `compile_blocks`, and gives way to the command."""

    def __init__(self, journal: Journal, options: Mapping[str, Any], owner: int) -> None:
        self._journal, self._options, self._progress = journal, options, _Progress(owner)
        self._blocks: weakref.WeakKeyDictionary[Any, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()  # by call
        self._is_stopped = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """The context in which sites reach the journal, and the command's own `compile_blocks` replaces ours."""

        @functools.wraps(compile_blocks)
        def replacing(model: Any, **options: Any) -> Any:
            if isinstance(model, nn.Module):
                self._undo(model)
            return compile_blocks(model, **options)

        try:
            with self._journal.recording(), mock.patch.object(fusepass, "compile_blocks", replacing):
                yield
        finally:
            self._progress.hide()

    def compile(self, model: nn.Module) -> None:
        """Compiles the model's blocks, apart from those that the command has compiled."""
        if self._is_stopped:
            return
        name, parts = type(dynamo.uncompiled(model)).__name__, list(model.modules())
        if dynamo.is_compiled(model):
            self._journal.add("model", name, "own")
            return
        plain = [part for part in parts if not dynamo.is_compiled(part)]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", f".*{NO_BLOCKS}")  # here that is no fault
                compile_blocks(model, **self._options)
        except Exception as error:
            warnings.warn(f"fusepass failed on {name} and left it as it is: {error!r}", FallbackWarning, 1)
            self._journal.add("model", name, "failed")
            return
        self._blocks.update({call: weakref.ref(part) for part in plain if (call := first_calls.compiled_call(part))})
        for part in (wrapped := list(filter(first_calls.has_compiled_forward, parts))):
            self._undo(part)
        has_ours, has_own = any(map(self._is_ours, parts)), wrapped or len(plain) < len(parts)
        self._journal.add("model", name, "blocks" if has_ours else "own" if has_own else "none")
        self._progress.show()

    def stop(self) -> None:
        """Takes back what it has compiled and recorded, and compiles no more."""
        if not self._is_stopped:
            self._is_stopped = True
            for reference in list(self._blocks.values()):
                if (block := reference()) is not None:
                    self._undo(block)
            self._journal.forget()

    def _is_ours(self, module: nn.Module) -> bool:
        return first_calls.compiled_call(module) in self._blocks

    def _undo(self, model: nn.Module) -> None:
        for part in filter(self._is_ours, model.modules()):
            first_calls.uncompile(part)


class _Progress:
    """A line for the first compilation of each class of block, and for each later one that takes noticeable time."""

    def __init__(self, owner: int) -> None:
        self._owner = owner  # the command's first process
        self._announced: set[str] = set()
        self._current: tuple[str, float] | None = None  # the block's name, and the start
        self.hide: Callable[[], None] = lambda: None

    def show(self) -> None:
        self.hide = dynamo_frame.call_around_compilations(self._start, self._end)

    def _start(self, _: object) -> None:
        block = current_block.get()
        self._current = (block.name, time.perf_counter()) if block else None
        if block and block.name not in self._announced:
            _write(f"{self._prefix()} compiling {block.name} ..." + "\n" * (not self._is_alone()))

    def _end(self, _: object) -> None:
        if self._current is None:
            return
        (name, start), self._current = self._current, None
        seconds, again = time.perf_counter() - start, name in self._announced
        self._announced.add(name)
        if not again and self._is_alone():
            _write(f" {seconds:.1f} s\n")
        elif not again or seconds >= _NOTICEABLE:
            _write(f"{self._prefix()} compiled {name}{' again' * again} in {seconds:.1f} s\n")

    def _is_alone(self) -> bool:
        """Whether a line can wait for its end. Workers and ranks write at the same time."""
        return os.getpid() == self._owner and os.environ.get("WORLD_SIZE", "1") == "1"

    def _prefix(self) -> str:
        return "fusepass:" if self._is_alone() else f"fusepass (process {os.getpid()}):"


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
