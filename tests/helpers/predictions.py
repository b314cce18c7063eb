"""What is needed to compare whole predictions, which draw random numbers and make tensors of their own."""

import copy
import random

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from helpers.support import DEVICE, FP32

FP64 = torch.float64


def _cast(tree, old, new):
    """The tree with its tensors and dtypes of `old` as `new`."""

    def cast(leaf):
        return leaf.to(new) if isinstance(leaf, torch.Tensor) and leaf.dtype == old else new if leaf is old else leaf

    return tree_map(cast, tree)


class AllInFloat64(TorchDispatchMode):
    """Makes float32 tensors in float64. Random numbers are drawn in float32, so that a seed keeps its meaning."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        draws = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name()
        given, keywords = _cast((args, kwargs or {}), *((FP64, FP32) if draws else (FP32, FP64)))
        result = func(*given, **keywords)
        return args[0].copy_(result) if draws and result is next(iter(given), None) else _cast(result, FP32, FP64)


def seeded(predict, model, inputs):
    """The prediction's results, and the generator's state after it."""
    inputs = tree_map_only(torch.Tensor, torch.clone, inputs)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    return predict(model, inputs), (torch.cuda if DEVICE == "cuda" else torch).get_rng_state()


def seeded_in_float64(predict, model, inputs):
    model, inputs = copy.deepcopy(model).double(), _cast(inputs, FP32, FP64)
    with AllInFloat64():
        return seeded(predict, model, inputs)[0]
