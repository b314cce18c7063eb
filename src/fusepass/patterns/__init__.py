"""The patterns. Each gives a match or a refusal with its reason; none imports Triton or another pattern."""

from fusepass.patterns import attention, conv1d, segments, trimul, var_mean

BUILT_IN = (trimul.PATTERN, conv1d.PATTERN, attention.PATTERN, var_mean.PATTERN, segments.PATTERN)
PATTERNS = {pattern.name: pattern for pattern in BUILT_IN}  # `register_pattern` adds to it
