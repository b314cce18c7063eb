"""The segments functions' operands and references."""

import math
from functools import partial

import torch

from helpers.support import DEVICE

ODD = {
    "gaps": [(2, 5, 1), (9, 12, 0), (13, 20, 2)],
    "overlaps": [(0, 12, 1), (8, 20, 0), (10, 23, 2)],
    "empty": [(0, 9, 1), (9, 9, 0), (9, 23, 2)],
    "backwards": [(15, 23, 1), (9, 4, 0), (0, 15, 2)],
    "negative and past the end": [(0, -9, -1), (-9, -3, 0), (-3, 99, 2)],
}


def calls():
    """Rows and spans: tilings first, so that the bounds are symbols by the time that they turn odd."""
    yield from ((rows, [(0, a, 2), (a, b, row), (b, rows, 3)]) for rows, a, b, row in TILINGS)
    yield from ((23, spans) for spans in ODD.values())


TILINGS = [(23, 5, 9, 2), (30, 7, 20, 4), (48, 16, 32, 3), (19, 3, 17, 2)]

randn = partial(torch.randn, device=DEVICE)
REFERENCE = [(0, 19, 1), (19, 100, 4), (100, 201, 8), (201, 259, 2)]


def with_special_values(tensor):
    finfo = torch.finfo(tensor.dtype)
    special = [math.nan, math.inf, -math.inf, 0.0, -0.0, -1.0, finfo.max, -finfo.max, finfo.tiny, finfo.tiny / 4]
    drawn = torch.tensor(special).to(tensor)[torch.randint(len(special), tensor.shape)]
    return torch.where(torch.rand_like(tensor) < 0.2, drawn, tensor)
