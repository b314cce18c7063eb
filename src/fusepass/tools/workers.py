"""Extends a command's watch to the Python processes that it starts.

A forked process inherits it. Any other finds its settings in the environment, by way of `startup/sitecustomize.py`.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from fusepass._torch import first_calls
from fusepass.tools.autocompile import AutoCompiler
from fusepass.tools.interception import Interception
from fusepass.tools.journal import Journal


@contextmanager
def watching_all(journal: Journal, options: Mapping[str, Any], explains: bool) -> Iterator[None]:
    """Inside, models are compiled at their first call, here and in new processes. If it `explains`, only on a GPU."""
    settings = {
        "python": sys.prefix + sys.version,
        "owner": os.getpid(),
        "journal": journal.path,
        "options": options,
        "explains": explains,
    }
    path = filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
    with ExitStack() as contexts:
        variables = {"FUSEPASS_COMMAND": json.dumps(settings), "PYTHONPATH": os.pathsep.join(path)}
        contexts.enter_context(mock.patch.dict(os.environ, variables))
        contexts.enter_context(first_calls.watching(join(settings, contexts).compile))
        yield


def join(settings: Mapping[str, Any], contexts: ExitStack) -> AutoCompiler:
    """Makes this process take part until `contexts` is closed, and gives what is to get its models."""
    journal = Journal(settings["journal"])
    compiler = AutoCompiler(journal, settings["options"], settings["owner"])
    contexts.enter_context(compiler.active())
    if settings["explains"]:
        contexts.enter_context(Interception(journal, on_own_call=compiler.stop).patch())
    return compiler
