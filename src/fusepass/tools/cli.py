"""The `fusepass` command: reads its arguments, and tells them from those of the command that it runs."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from fusepass._torch import compiler
from fusepass.hardware import has_triton
from fusepass.options import parse
from fusepass.tools import demo
from fusepass.tools.command import BadCommand, find_command
from fusepass.tools.explain_command import explain_command
from fusepass.tools.run import run

_OPTIONS: dict[str, dict[str, Any]] = {  # those of `compile_blocks`
    "mode": {"help": "torch.compile's mode for the blocks"},
    "disable": {"metavar": "PATTERNS", "help": "patterns to leave alone, with commas between them"},
    "precision": {"help": "of float32 products; by default torch's setting"},
    "force": {"action": "store_const", "const": True, "help": "fuse at sizes at which it does not pay, too"},
    "interpret": {"action": "store_const", "const": True, "help": "on a CPU, run the kernels in Triton's interpreter"},
}
_WITH_A_VALUE = {"--require", *(f"--{name}" for name, how in _OPTIONS.items() if "action" not in how)}
_COMMAND = "COMMAND is a console script, a Python file or -m MODULE, and all that follows it is its own."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and gives its exit status."""
    parser, tools = _parsers()
    ours, theirs = _split(list(sys.argv[1:] if argv is None else argv))
    args = parser.parse_args(ours)
    if args.tool == "demo":
        return 0 if demo.run() else 1
    options = {name: getattr(args, name) for name in _OPTIONS}
    try:
        command = find_command(theirs, args.tool)
        parse({f"--{name}": value for name, value in options.items() if name != "mode"}, "--")
        compiler.options_of_mode(args.mode)
    except (BadCommand, ValueError, RuntimeError) as error:
        tools[args.tool].error(str(error))
    if args.tool == "run":
        run(command, options)
        return 0
    required = [name.strip() for names in args.require for name in names.split(",")]
    return explain_command(command, options, required, args.json)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our words, and those of the command to run. `explain` also has its own two options right after the program."""
    if words[:1] not in (["run"], ["explain"]):
        return words, []
    start = 1
    while start < len(words) and words[start].startswith("-") and words[start] not in ("-m", "--"):
        start += 1 + (words[start] in _WITH_A_VALUE)
    ours, theirs = words[:start], words[start:]
    if theirs[:1] == ["--"]:
        return ours, theirs[1:]
    if words[0] == "run":
        return ours, theirs
    start = end = 1 + (theirs[:1] == ["-m"])
    while end < len(theirs) and theirs[end].partition("=")[0] in ("--json", "--require"):
        end += 1 + (theirs[end] in _WITH_A_VALUE)
    return ours + theirs[start:end], theirs[:start] + theirs[end + (theirs[end : end + 1] == ["--"]) :]


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The command's parser, and those of the tools that run another command."""
    parser = argparse.ArgumentParser(prog="fusepass", description='Tools for torch.compile(backend="fusepass").')
    parser.add_argument("--version", action="version", version=", ".join(map(" ".join, versions().items())))
    choices = parser.add_subparsers(dest="tool", required=True)
    purposes = {
        "run": "run a command unchanged, with its models compiled block by block",
        "explain": "run a command; print what fuses on a GPU, what does not, where and why",
    }
    tools = {}
    for name, purpose in purposes.items():
        usage = "%(prog)s [options] COMMAND ..."
        tools[name] = choices.add_parser(
            name, help=purpose, description=purpose, usage=usage, epilog=_COMMAND, allow_abbrev=False
        )
        for option, how in _OPTIONS.items():
            tools[name].add_argument(f"--{option}", **how)
    explain = tools["explain"]
    explain.add_argument("--json", action="store_true", help="print JSON, and send the command's own output to stderr")
    explain.add_argument(
        "--require", action="append", default=[], metavar="PATTERN", help="exit with 1 unless it fuses; repeatable"
    )
    choices.add_parser("demo", help="compile a few workloads; print what fused, the error and, on a GPU, the times")
    return parser, tools


def versions() -> dict[str, str]:
    """The installed versions of fusepass, torch and Triton."""

    def installed(name: str) -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return "not installed"

    # torch's builds for ROCm and XPU bring Triton under other distribution names.
    triton = importlib.import_module("triton").__version__ if has_triton() else "not installed"
    return {"fusepass": installed("fusepass"), "torch": installed("torch"), "triton": triton}
