"""Reports the sites that stop fusing because Dynamo has compiled their function too often, and now runs it eagerly."""

from __future__ import annotations

from collections.abc import Iterable
from types import CodeType
from weakref import WeakKeyDictionary

from fusepass._torch import dynamo
from fusepass.report import Site, publish

_fused: WeakKeyDictionary[CodeType, dict[tuple[str, str], None]] = WeakKeyDictionary()  # patterns and sources, in order


def watch_recompile_limit(sites: Iterable[Site]) -> None:
    """For the sites of the frame that is being compiled."""
    if (places := [(site.pattern, site.source) for site in sites if site.reason is None]) and dynamo.frame_code():
        _fused.setdefault(dynamo.frame_code(), {}).update(dict.fromkeys(places))
        dynamo.on_recompile_limit(_report)


def _report(code: CodeType, setting: str) -> None:
    reason = (
        f"`{code.co_name}` reached Dynamo's recompile limit, and new shapes or values now run eagerly: "
        f"TORCH_LOGS=recompiles shows what varies, and {setting} is the limit"
    )
    publish(Site(pattern, source, reason) for pattern, source in _fused.pop(code, ()))
