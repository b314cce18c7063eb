"""Where our kernels are behind inductor's or SDPA's, as `make sweep` measured it on an H100."""

import math
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from fusepass._torch import pytree, symbolic
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Context
from fusepass.graph.match.indices import extent
from fusepass.graph.match.profitability import Rule, at_least, threshold_fields
from fusepass.graph.match.terms import Term
from fusepass.patterns.attention.match import Attention
from fusepass.patterns.attention.sdpa_backends import Call, as_call, chosen_backend, is_right

_SHORT_LOOP = 16384  # bytes of keys that a program reads in the time of one of inductor's launches
_LOOPS = 128  # for each channel of a head, to fill the GPU
_WIDEST_BYTES = 512  # of a head in inference, and half of that in training. Wider ones spill from the registers
_WIDE_SCORES = (1 << 21, 1 << 24)  # that the widest need in inference, in float32 and otherwise
_WIDE_DECODING = 1 << 13  # likewise for one query, in float32
_LONG_BAND = 2048  # keys, from which a band halves the work
_MOST_BYTES = 1 << 34  # of the scores. Inductor keeps three such tensors, which few GPUs can

# Below these, our portable kernels and their cheaper launch are level with cuDNN's or ahead.
_WIDTHS = range(40, 257, 8)
_LEAST_LENGTH = 192
_LEAST_SCORES = 1 << 23
_LEAST_FOR_ONE_QUERY = 257  # keys, from which ours take two launches
_LEAST_FOR_WIDE_HEADS = 65  # as a length, for heads of over 64 channels
_OURS_FROM_LENGTH = 4096  # for plain bf16 inference with heads of 64, where ours needs no maximum


def threshold(attention: Attention, precision: str | None) -> dict[str, Any]:
    """The size from which the site pays, as a fusion's fields.

    `precision` is None if SDPA is to run, whose wide heads do not spill. These rules compare with stored scores.
    Where inductor calls SDPA instead, `suits_sdpa` chooses the faster kernel.
    """
    if attention.inductor_calls_sdpa:
        return {}
    *_, queries, keys = sizes = list(map(extent, attention.axes))
    scores, trains, dtype = math.prod(sizes), attention.trains, attention.computed
    dim = max(symbolic.hint(extent(axis)) for axis in (attention.dim, attention.channels))
    width, most = max(32, 1 << (dim - 1).bit_length()), _MOST_BYTES // dtype.itemsize
    head_bytes, exact = width * dtype.itemsize, dtype == torch.float32
    rules: list[Rule] = []
    if precision and head_bytes > _WIDEST_BYTES // (1 + trains):
        banded = trains and any(step.band is not None for step in attention.steps)
        gains = banded and head_bytes == _WIDEST_BYTES and (precision == "highest" or not exact)
        rules.append(at_least(keys, _LONG_BAND, "keys") if gains else at_least(scores, most, "scores"))
    if trains:
        rules.append(_fills_the_gpu(attention, scores, queries, keys, width, head_bytes))
    elif head_bytes == _WIDEST_BYTES and not same(queries, 1):
        rules.append(at_least(scores, _WIDE_SCORES[not exact], "scores"))
    elif head_bytes == _WIDEST_BYTES and exact:
        rules.append(at_least(scores, _WIDE_DECODING, "scores"))
    subject = (
        f"{'training' if trains else 'inference'} with {str(dtype).removeprefix('torch.')} heads of {dim} channels"
    )
    return threshold_fields(subject, rules, saves_memory=scores >= most)


def _fills_the_gpu(attention: Attention, scores: Any, queries: Any, keys: Any, width: int, head_bytes: int) -> Rule:
    """The rule for training, where a program loops twice over the keys, and over the queries that share them."""
    held = set(attention.key.core().indices) | set(attention.value.core().indices)
    steps = 2 * keys + queries * math.prod(index.size for index in attention.outer if index not in held)
    steps *= 1 + any(
        isinstance(leaf, Term) and leaf.value.requires_grad for leaf in pytree.tree_leaves(attention.steps)
    )
    enough = at_least(scores, steps * width * _LOOPS // 3, "scores at these lengths")
    return Rule(enough.met | (steps * head_bytes <= 3 * _SHORT_LOOP), enough.text)


def has_cudnn(device: torch.device) -> bool:
    """Whether torch would choose cuDNN's kernel, as it does on Hopper unless told otherwise."""
    if device.type != "cuda" or not torch.cuda.is_available() or torch.cuda.get_device_capability(device)[0] != 9:
        return False
    deterministic = torch.are_deterministic_algorithms_enabled()
    return torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled() and not deterministic


def is_unmeasured(device: torch.device) -> bool:
    """Whether it is a GPU on which our kernels have not been timed against SDPA's, which is any but Hopper."""
    return device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] != 9


def suits_sdpa(attention: Attention, context: Context) -> bool:
    """On Hopper, whether cuDNN is ahead of our portable kernels. Elsewhere, whether flash or cuDNN takes the site."""
    call = None if context.force else as_call(attention, context.fallback_random)
    if call is None:
        return False
    if has_cudnn(call.device):
        backend, takes = SDPBackend.CUDNN_ATTENTION, _cudnn_is_ahead(attention, call)
    elif is_unmeasured(call.device):
        backend = chosen_backend(call._replace(dim=attention.root.sizes.fixed(call.dim)))
        takes = backend == SDPBackend.FLASH_ATTENTION or (
            backend == SDPBackend.CUDNN_ATTENTION and (_is_static(call) or attention.inductor_calls_sdpa)
        )
    else:
        return False
    return takes and is_right(backend, call, attention.root.sizes)


def _is_static(call: Call) -> bool:
    """Whether no size is symbolic. cuDNN plans again for every shape, so it gets others only as from inductor."""
    return all(isinstance(size, int) for size in (call.batch, call.heads, call.queries, call.keys, call.dim))


def _cudnn_is_ahead(attention: Attention, call: Call) -> bool:
    if not (isinstance(call.dim, int) and call.dim in _WIDTHS):
        return False
    unshifted = call.dtype == torch.bfloat16 and call.dim == 64 and not (call.causal or call.trains)
    if call.dropout or not _is_static(call):
        gains = call.dim > 64 or not (call.dropout or unshifted)
        if call.causal or not (gains and attention.inductor_calls_sdpa):
            return False
    sizes, grouped = list(map(extent, attention.axes)), not same(call.heads, call.kv_heads)
    return _is_large(sizes, call.dim, call.trains, grouped, unshifted)


def _is_large(sizes: list[Any], dim: int, trains: bool, grouped: bool, unshifted: bool) -> bool:
    """Whether the sizes suit cuDNN. A symbolic one does, so no guard is needed, but for decoding's many lengths."""

    def reaches(size: Any, least: int) -> bool:
        return not isinstance(size, int) or size >= least

    *_, queries, keys = sizes
    if not reaches(queries, 2):
        return isinstance(math.prod(sizes), int) and keys >= _LEAST_FOR_ONE_QUERY and not grouped
    if dim > 128:
        return reaches(keys, _LEAST_FOR_WIDE_HEADS)
    if unshifted and reaches(queries, _OURS_FROM_LENGTH) and reaches(keys, _OURS_FROM_LENGTH):
        return False
    least = _LEAST_LENGTH if dim <= 64 else min(_LEAST_LENGTH, _LEAST_FOR_WIDE_HEADS)
    long = reaches(keys, least) and (trains or reaches(queries, least))
    return long and reaches(math.prod(sizes), _LEAST_SCORES)
