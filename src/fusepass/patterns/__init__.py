"""The patterns. Each gives a match or a refusal with its reason; none imports Triton or another pattern."""

from fusepass.patterns import trimul

PATTERNS = (trimul.PATTERN,)
