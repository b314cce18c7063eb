"""Where the Gluon kernels run. Each stands in for a portable Triton kernel, which every other setup gets."""

import triton

# Gluon is experimental and changes with each release, so a release is listed once its kernels have run on an H100.
# `triton_compat.py` has what differs between them.
TESTED_RELEASES = (3, 6), (3, 7), (3, 8), (3, 9)


def release() -> tuple[int, ...]:
    """Triton's major and minor version."""
    return tuple(map(int, triton.__version__.split(".")[:2]))


def is_tested_release() -> bool:
    return release() in TESTED_RELEASES


def untested_release_note() -> str:
    """Why this release of Triton gets only the portable kernels, for the report."""
    oldest, *_, newest = (f"{major}.{minor}" for major, minor in TESTED_RELEASES)
    return f"the faster ones for Hopper need Triton {oldest} to {newest}, and this is {triton.__version__}"


def runs_on(device_type: str, capability: int) -> bool:
    """Whether the Gluon kernels can run on such a device. Triton's interpreter has no Gluon."""
    return device_type == "cuda" and capability == 90 and is_tested_release()
