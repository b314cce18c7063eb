"""The patterns. Each gives a match or a refusal with its reason; none imports Triton or another pattern."""

from fusepass.patterns import attention, trimul

PATTERNS = (trimul.PATTERN, attention.PATTERN)
