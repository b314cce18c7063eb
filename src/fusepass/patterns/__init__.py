"""The patterns. Each gives a match or a refusal with its reason; none imports Triton or another pattern."""

from fusepass.patterns import attention, conv1d, segments, trimul, var_mean

PATTERNS = (trimul.PATTERN, attention.PATTERN, conv1d.PATTERN, var_mean.PATTERN, segments.PATTERN)
