"""Where our kernels are behind inductor's or SDPA's, as `make sweep` measured it on an H100."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from fusepass._torch import pytree, symbolic
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Context
from fusepass.graph.match.indices import extent, indices
from fusepass.graph.match.profitability import Rule, at_least, threshold_fields
from fusepass.graph.match.queries import Linear
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Refusal, require
from fusepass.kernels.attention.spec import MASKS, SPLIT_FP16_TRAINS_FROM_SCORES, block_mask_pays
from fusepass.patterns.attention.match import Attention
from fusepass.patterns.attention.sdpa_backends import Call, as_call, chosen_backend, is_right

_SHORT_LOOP = 16384  # bytes of keys that a program reads in the time of one of inductor's launches
_LOOPS = 128  # for each channel of a head, to fill the GPU
_WIDEST_BYTES = 512  # of a head in inference, and half of that in training. Wider ones spill from the registers
_WIDE_SCORES = (1 << 21, 1 << 24)  # that the widest need in inference, in float32 and otherwise
_WIDE_DECODING = 1 << 13  # likewise for one query, in float32
_LONG_BAND = 2048  # keys, from which a band halves the work
_MOST_BYTES = 1 << 34  # of the scores. Inductor keeps three such tensors, which few GPUs can

_FP32_CALL_SCORES = 1 << 22  # below which an unmasked call in float32 waits for the host, and our launch is dearer
# Below these, our portable kernels and their cheaper launch are level with cuDNN's or ahead.
_WIDTHS = range(40, 257, 8)
_LEAST_LENGTH = 192
_LEAST_SCORES = 1 << 23
_LEAST_FOR_ONE_QUERY = 257  # keys, from which ours take two launches
_LEAST_FOR_WIDE_HEADS = 65  # as a length, for heads of over 64 channels
_OURS_FROM_LENGTH = 4096  # for plain bf16 inference with heads of 64, where ours needs no maximum
# cuDNN is also ahead in inference with many queries whose keys fit one of its tiles, as in cross-attention to a prompt.
_LEAST_ROWS = 1 << 17  # queries, over all heads
_FEW_KEYS = (range(65, 129), range(17, 129))  # for heads of up to 64 channels, and for wider ones

# For the layers around a site.
_WIDEST_LAYER = 128  # channels, and twice as many for inference in half precision
_LEAST_TOKENS = (2048, 16384)  # up to that width, and above it
_WIDEST_BIAS = 16  # channels of a layer that pays alone, since all its time is the norm's


def threshold(attention: Attention, precision: str | None) -> dict[str, Any]:
    """The size from which the site pays, as a fusion's fields.

    `precision` is None if SDPA is to run, whose wide heads do not spill. These rules compare with stored scores.
    Where inductor calls SDPA instead, `suits_sdpa` chooses the faster kernel.
    """
    if attention.is_call and not _takes_the_math_backend(attention):
        return _threshold_of_a_call(attention)
    if attention.inductor_calls_sdpa and not attention.is_call:
        return {}
    *_, queries, keys = sizes = list(map(extent, attention.axes))
    scores, trains, dtype = math.prod(sizes), attention.trains, attention.computed
    dim = _head_size(attention)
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


def _head_size(attention: Attention) -> int:
    """The present number of channels in the wider kind of head."""
    return max(symbolic.hint(extent(axis)) for axis in (attention.dim, attention.channels))


def _threshold_of_a_call(attention: Attention) -> dict[str, Any]:
    """The same for a call that would run a fused kernel of torch's. Half precision has no threshold."""
    (call,) = attention.replaces
    scores, is_float32 = math.prod(map(extent, attention.axes)), attention.computed == torch.float32
    if is_float32 and attention.trains and _head_size(attention) > 64:
        rule = at_least(scores, SPLIT_FP16_TRAINS_FROM_SCORES, "scores")
        return threshold_fields("training a call of SDPA with float32 heads of over 64 channels", [rule])
    if not is_float32 or attention.trains or call.args["attn_mask"]:
        return {}
    return threshold_fields("a call of SDPA in float32 without a mask", [at_least(scores, _FP32_CALL_SCORES, "scores")])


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
    has_few_keys = isinstance(keys, int) and keys in _FEW_KEYS[dim > 64]
    if has_few_keys and not trains and reaches(queries, _LEAST_LENGTH) and reaches(math.prod(sizes[:-1]), _LEAST_ROWS):
        return True
    if dim > 128:
        return reaches(keys, _LEAST_FOR_WIDE_HEADS)
    if unshifted and reaches(queries, _OURS_FROM_LENGTH) and reaches(keys, _OURS_FROM_LENGTH):
        return False
    least = _LEAST_LENGTH if dim <= 64 else min(_LEAST_LENGTH, _LEAST_FOR_WIDE_HEADS)
    long = reaches(keys, least) and (trains or reaches(queries, least))
    return long and reaches(math.prod(sizes), _LEAST_SCORES)


def precision_of(attention: Attention, context: Context) -> str:
    """For float32. SDPA's fused kernel has fp32 accuracy at any setting, and only its math backend follows torch's."""
    return "highest" if attention.is_call and not _takes_the_math_backend(attention) else context.precision


def _takes_the_math_backend(attention: Attention) -> bool:
    """Whether a call's ranks or batches leave SDPA no fused kernel. Three axes do so only before torch 2.14."""
    q, k, v = (term.value.shape for term in (attention.query, attention.key, attention.value))
    ranks = (3, 4) if torch.__version__ >= "2.14" else (4,)
    return not (len(q) == len(k) == len(v) and len(q) in ranks and same(q[:-3], k[:-3]) and same(q[:-3], v[:-3]))


def why_the_call_stays(attention: Attention) -> Refusal | None:
    """Raises if torch's own kernel is to keep a call. Gives the refusal if that depends on our Hopper kernels."""
    (call,), device = attention.replaces, attention.root.value.device
    if _takes_the_math_backend(attention):
        return None
    spills = attention.computed == torch.float32 and _head_size(attention) * 4 > _WIDEST_BYTES
    require(
        not spills, "torch's own kernel takes it, since float32 heads of over 128 channels spill from our registers"
    )
    if call.args["attn_mask"]:
        return None
    require(not is_unmeasured(device), "torch's own kernel takes it, and ours have not been timed on this GPU")
    return None if attention.computed == torch.float32 else Refusal("torch's own kernel is level with ours, or ahead")


def why_layers_stay(layers: Sequence[Linear], trains: bool, context: Context, is_gated: bool) -> str:
    """Why cuBLAS and inductor are ahead of one pass for these layers, if they are.

    Only their width matters under `force`, which `compile_blocks` sets to get the attention itself. A symbolic number
    of tokens counts as enough, so that no guard is needed: with few, the pass is still cheaper for the host.
    """
    first = layers[0]
    heights = [symbolic.hint(extent(layer.features)) for layer in layers]
    width = max(symbolic.hint(extent(first.summed)), *heights)
    widest = _WIDEST_LAYER * (1 if trains or first.dtype == torch.float32 else 2)
    if width > widest:
        dtype = str(first.dtype).removeprefix("torch.")
        return f"cuBLAS is faster {'in training ' * trains}for {dtype} layers of over {widest} channels"
    if context.force:
        return ""
    if not is_gated and len({layer.op for layer in layers}) == 1 and sum(heights) > _WIDEST_BIAS:
        return "cuBLAS is as fast for a single layer"
    tokens = extent(index for index in first.input.indices if index not in indices(first.summed))
    least = _LEAST_TOKENS[width > _WIDEST_LAYER]
    return f"they need {least:,} tokens, and there are {tokens:,}" if isinstance(tokens, int) and tokens < least else ""


def step_to_summarize(attention: Attention) -> int | None:
    """The step whose tensor is likely a mask with an element for each query and key, if skipping its blocks may pay."""
    *_, queries, keys = attention.axes
    sizes = [symbolic.hint(extent(axis)) for axis in attention.axes]
    has_bias = any(step.kind not in MASKS for step in attention.steps)
    if not (queries and block_mask_pays(sizes[-1], math.prod(sizes), has_bias)):
        return None
    for n, step in enumerate(attention.steps):
        if isinstance(step.tensor, Term) and step.kind in (*MASKS, "add") and not step.tensor.value.requires_grad:
            held = set(step.tensor.core().indices)
            shared = step.kind in MASKS or not held >= set(attention.outer[-1:])  # a bias for each head is no mask
            if shared and held >= set(indices((*queries, *keys))):
                return n
    return None
