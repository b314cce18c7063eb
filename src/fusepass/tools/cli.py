"""The `fusepass` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from fusepass.hardware import has_triton


def versions() -> dict[str, str]:
    def installed(name: str) -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return "not installed"

    # torch's builds for ROCm and XPU bring Triton under other distribution names.
    triton = importlib.import_module("triton").__version__ if has_triton() else "not installed"
    return {"fusepass": installed("fusepass"), "torch": installed("torch"), "triton": triton}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusepass", description='Tools for torch.compile(backend="fusepass").')
    parser.add_argument("--version", action="version", version=", ".join(map(" ".join, versions().items())))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="compile a few workloads; print what fused, the error and, on a GPU, the times")
    purpose = "run a script that calls torch.compile; print what fuses on a GPU, what does not, where and why"
    usage = "%(prog)s [-h] [--json] [--require PATTERN] script [-- the script's arguments]"
    explain = commands.add_parser("explain", help=purpose, description=purpose, usage=usage)
    explain.add_argument("script", type=Path)
    explain.add_argument("--json", action="store_true", help="print JSON, and send the script's own output to stderr")
    explain.add_argument(
        "--require", action="append", default=[], metavar="PATTERN", help="exit with 1 unless it fuses; repeatable"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser, words = _parser(), list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words else len(words)
    args, unknown = parser.parse_known_args(words[:end])
    if args.command == "demo":
        parser.parse_args(words)
        from fusepass.tools.demo import run

        return 0 if run() else 1
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. The script's own go after --")
    if not args.script.is_file():
        parser.error(f"there is no file {args.script}")
    from fusepass.tools.script import explain_script

    required = [name.strip() for names in args.require for name in names.split(",")]
    return explain_script(args.script, words[end + 1 :], required, args.json)
