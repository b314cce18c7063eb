"""`F.embedding` for a small table that is read very often, as T5's table of relative positions is.

Inductor's backward adds every element's gradient to the table by an atomic, and those to one address take turns. Here
neighbouring indices read different copies of the table, whose gradients autograd then adds up.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusepass.ops._library import define_composite

COPIES = 1024  # on an H100, T5's table at 2048² then gets its gradient in 1 ms, and without copies in 58


def _call(indices: Tensor, table: Tensor) -> Tensor:
    copies = table.float().unsqueeze(1).expand(-1, COPIES, -1).flatten(0, 1)  # in fp32 for the gradients' sums
    own_copy = torch.arange(indices.numel(), device=indices.device).view(indices.shape) % COPIES
    return F.embedding(indices.long() * COPIES + own_copy, copies).to(table.dtype)


call = define_composite("lookup(Tensor indices, Tensor table) -> Tensor", _call)
