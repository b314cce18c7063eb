"""Where the checkout lies, and how a test's subprocess finds the helpers."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]


def with_helpers(*folders):
    """The environment, with the helpers and these folders on Python's path."""
    path = *folders, ROOT / "tests", os.environ.get("PYTHONPATH")
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path)))}
