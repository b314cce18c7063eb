"""What `compile_blocks` asks of the backend while a block's graph is being compiled."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from fusepass.report import Site, publish


class TooFewSites(Exception):
    """Ends a compilation that would run a block's unchunked code without the kernels that it needs."""


class BlockScope(NamedTuple):
    name: str  # of the block's class
    needs: Mapping[str, int]  # sites that must fuse, by pattern. They then fuse at any size
    switched: Site | None  # for the report


current_block: ContextVar[BlockScope | None] = ContextVar("current_block", default=None)


def needed_sites() -> Mapping[str, int]:
    block = current_block.get()
    return block.needs if block else {}


def require_needed_sites(sites: Sequence[Site]) -> None:
    """Raises `TooFewSites`, after reporting the declined ones, unless these are all that the current block needs."""
    for pattern, needed in needed_sites().items():
        count = sum(site.pattern == pattern and site.reason is None for site in sites)
        if count < needed:
            publish(site for site in sites if site.reason is not None)
            raise TooFewSites(f"{count} of its {needed} {pattern} sites fused")
