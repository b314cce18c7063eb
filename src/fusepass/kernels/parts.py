"""Products of fp32 values on the tensor cores, through 16-bit parts that add up to each value.

An operand is a tuple of parts, the largest first. A half-precision value is its own one part. What nothing bounds, such
as a gradient, cannot be scaled into fp16. bf16 has fp32's range: two bf16 parts exceed TF32's accuracy, and three give
fp32's. Of three, each is held at `LIFT` times the scale of the one before, or those of a tiny value would underflow.
"""

import triton
import triton.language as tl

LIFT = tl.constexpr(128.0)  # a lifted part is still no larger than the value
_LARGEST_BF16, _INFINITY = tl.constexpr(255 * 2.0**120), tl.constexpr(float("inf"))


@triton.jit
def split(value, DTYPE: tl.constexpr, PARTS: tl.constexpr, CLAMP: tl.constexpr = False):
    """A value as `PARTS` parts of this dtype, the largest first.

    With `CLAMP` no finite value rounds to inf. An inf goes to the last part, which multiplies only the other operand's
    first, and so gives no NaN. Its other parts keep its sign.
    """
    parts = ()
    if CLAMP and PARTS > 1:
        limit = tl.where(tl.abs(value) < _INFINITY, _LARGEST_BF16, 1.0)
    for part in tl.static_range(tl.constexpr(PARTS - 1)):
        parts += ((tl.clamp(value.to(tl.float32), -limit, limit) if CLAMP else value).to(DTYPE),)
        value -= parts[part].to(tl.float32)
        if PARTS == 3:
            value *= LIFT
    return parts + (value.to(DTYPE),)


@triton.jit
def load_parts(pointers, part_stride, inside, PARTS: tl.constexpr):
    parts = ()
    for part in tl.static_range(tl.constexpr(PARTS)):
        parts += (tl.load(pointers + part * part_stride, inside, 0.0),)
    return parts


@triton.jit
def add_product(total, left, right, PARTS: tl.constexpr):
    """total + left · right. `left` is split here, and `right` is a tuple of at most `PARTS` parts."""
    return add_product_of_parts(total, split(left, right[0].dtype, PARTS, CLAMP=True), right)


@triton.jit
def add_product_of_parts(total, left, right):
    """total + left · right, without the products of parts that are too small to count."""
    PARTS: tl.constexpr = len(left)
    partial = tl.zeros_like(total) if PARTS == 3 else total  # tensor cores truncate what they add to a large sum
    for order in tl.static_range(tl.constexpr(PARTS - 1), -1, -1):
        for theirs in tl.static_range(tl.constexpr(len(right))):
            if theirs <= order:
                partial = tl.dot(left[order - theirs], right[theirs], partial)
        if PARTS == 3 and order > 0:
            partial *= 1 / LIFT
    if PARTS == 2:
        # Using the sum makes Triton wait for it. Before 3.8, a loop's next step would overwrite the parts still in use.
        partial = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [partial], tl.float32, True, 1)
    return total + partial if PARTS == 3 else partial
