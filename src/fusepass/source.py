"""A hash of the package's own source, so that no cached graph or kernel outlives an upgrade or an edit."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_hash(folder: str = "") -> str:
    """The hash of the whole package, or of one of its folders."""
    digest = hashlib.sha256()
    for path in sorted((Path(__file__).parent / folder).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
