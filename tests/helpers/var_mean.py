"""var_mean against eager's."""

from functools import partial

import torch

from fusepass.ops import var_mean
from helpers.support import DEVICE, check, check_training

randn = partial(torch.randn, device=DEVICE)


def compare(x, dim=None, view=lambda x: x, run=check, **settings):
    def model(x, function=torch.var_mean):
        return tuple(result.contiguous() for result in function(view(x), dim, **settings))

    run(model, x.requires_grad_(run is check_training), compiler=lambda _: partial(model, function=var_mean))
