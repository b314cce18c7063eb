"""The Python program behind a command line, and how to run it in this process as `python` would."""

import builtins
import importlib.machinery
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, TracebackType

_PYTHON = re.compile(r"python[\d.]*t?")
_SHELL_TRAMPOLINE = "'''exec' "  # how pip and uv name an interpreter whose path is too long for a `#!` line


class BadCommand(Exception):
    """The command cannot run in this process. The message says what to type."""


@dataclass(frozen=True)
class Command:
    """A file's path or a module's name, with its arguments."""

    program: str
    arguments: Sequence[str]
    is_module: bool = False

    def execute(self) -> None:
        """Makes it the process's main program, and runs it. What it raises passes through."""
        main = ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        # multiprocessing keeps the second name for the classes in what a spawned process sends back.
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        sys.argv = ["-m" if self.is_module else self.program, *self.arguments]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.getcwd() if self.is_module else str(Path(self.program).resolve().parent)
        if self.is_module:
            runpy._run_module_as_main(self.program)  # type: ignore[attr-defined]  # what `python -m` calls
        else:
            file = os.path.abspath(self.program)
            vars(main).update(__file__=file, __loader__=importlib.machinery.SourceFileLoader("__main__", file))
            exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))


def own_frames(error: BaseException) -> TracebackType | None:
    """The part of a traceback that lies inside the command."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code is not Command.execute.__code__:
        frames = frames.tb_next
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames


def find_command(words: Sequence[str], tool: str) -> Command:
    """Reads `SCRIPT ...`, `FILE ...` or `-m MODULE ...`, each also after `python`. `tool` is for the messages."""
    if words and _PYTHON.fullmatch(Path(words[0]).name):
        if (python := shutil.which(words[0])) and not _is_this_python(python):
            raise BadCommand(_for_another_python(shlex.join(words[1:]), python, tool))
        if not words[1:] or (words[1].startswith("-") and words[1] != "-m"):
            raise BadCommand(f"give Python's own options first: python OPTIONS -m fusepass {tool} FILE")
        return _module(words[2:]) if words[1] == "-m" else _file(words[1], words[2:])
    if not words:
        raise BadCommand("give a console script, a Python file or -m MODULE")
    if words[0] == "-m":
        return _module(words[1:])
    name, *arguments = words
    path = (
        name if os.path.isfile(name) else shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    )
    if not path:
        raise BadCommand(f"there is no file {name}, and no such command on PATH")
    if not path.endswith(".py"):
        _require_this_python(path, tool)
    return _file(path, arguments)


def _module(words: Sequence[str]) -> Command:
    if not words:
        raise BadCommand("-m needs a module's name")
    return Command(words[0], words[1:], is_module=True)


def _file(path: str, arguments: Sequence[str]) -> Command:
    _first_lines(path)
    return Command(path, arguments)


def _first_lines(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            return file.read(4096).decode("utf-8-sig", "replace").split("\n")
    except OSError as error:
        raise BadCommand(f"cannot read {path}: {error.strerror}") from None


def _require_this_python(path: str, tool: str) -> None:
    """Raises unless the file's `#!` line names this interpreter, or it is text without one."""
    first, second, *_ = *_first_lines(path), ""
    if not first.startswith("#!") and "\0" not in first and not path.endswith(".sh"):
        return
    if second.startswith(_SHELL_TRAMPOLINE):
        line = shlex.split(second)[1:2]
    else:
        line = first[2:].split() if first.startswith("#!") else []
    python = next((word for word in line if _PYTHON.fullmatch(Path(word).name)), None)
    if python is None:
        raise BadCommand(f"{path} is no Python program: put `fusepass {tool}` before the Python command that it starts")
    if not _is_this_python(shutil.which(python) or python):
        advice = f"Or, for this Python: fusepass {tool} {shlex.join([sys.executable, path])} ..."
        raise BadCommand(f"{_for_another_python(shlex.quote(path), python, tool)} ...\n{advice}")


def _is_this_python(python: str) -> bool:
    """Whether it starts this version in this environment. A path does not tell: it may be a link, or pyenv's shim."""
    if python == sys.executable:
        return True
    try:
        answer = subprocess.check_output([python, "-c", "import sys; print(sys.prefix + sys.version)"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return sys.prefix + sys.version in answer.splitlines()


def _for_another_python(command: str, python: str, tool: str) -> str:
    return (
        f"the command is for {python}, and this fusepass belongs to {sys.executable}.\n"
        f"Install fusepass there, and type: {python} -m fusepass {tool} {command}"
    )
