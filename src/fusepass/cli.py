"""The `fusepass` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from importlib import metadata


def versions() -> dict[str, str]:
    def installed(name: str) -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return "not installed"

    return {name: installed(name) for name in ("fusepass", "torch", "triton")}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fusepass", description='Tools for torch.compile(backend="fusepass").')
    parser.add_argument("--version", action="version", version=", ".join(map(" ".join, versions().items())))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="compile a few workloads; print what fused, the error and, on a GPU, the times")
    parser.parse_args(argv)
    from fusepass.demo.run import run

    return 0 if run() else 1
