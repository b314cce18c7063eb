"""Where the Gluon kernels run. Each stands in for a portable Triton kernel, which every other setup gets."""

from __future__ import annotations

import triton

# Gluon is experimental and changes with each release, so a release is listed once its kernels have run on an H100.
TESTED_RELEASES = ("3.6.",)


def is_tested_release() -> bool:
    return triton.__version__.startswith(TESTED_RELEASES)


def runs_on(device_type: str, capability: int) -> bool:
    """Triton's interpreter has no Gluon."""
    return device_type == "cuda" and capability == 90 and is_tested_release()
