"""Carries `fusepass run` and `fusepass explain` into the Python processes that their command starts.

They put this folder on PYTHONPATH, so Python imports the file as it starts. It waits for torch to be imported, and
imports fusepass only when a model is called: a DataLoader's or inductor's worker pays for neither.
"""

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_until_exit = contextlib.ExitStack()


class _AfterTorch:
    """A finder of modules that leaves the finding to the others, and starts to watch once torch is imported."""

    def __init__(self, settings: Any) -> None:
        self._settings = settings
        self._compiler: Any = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_watch(module: Any) -> None:
                execute(module)
                self._watch()

            spec.loader.exec_module = execute_and_watch
        return spec

    def _watch(self) -> None:
        path = os.path.normpath(os.path.join(_FOLDER, "..", "..", "_torch", "first_calls.py"))
        first_calls = _load(importlib.util.spec_from_file_location("_fusepass_first_calls", path))
        _until_exit.enter_context(first_calls.watching(self._on_model))

    def _on_model(self, model: Any) -> None:
        if self._compiler is None:
            from fusepass.tools.workers import join

            self._compiler = join(self._settings, _until_exit)
        self._compiler.compile(model)


def _load(spec: Any) -> Any:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start() -> None:
    settings = json.loads(os.environ.get("FUSEPASS_COMMAND", "{}"))
    if settings.get("python") == sys.prefix + sys.version:  # another environment may lack fusepass
        sys.meta_path.insert(0, _AfterTorch(settings))
    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere):
        _load(hidden)


if __name__ == "sitecustomize":
    _start()
