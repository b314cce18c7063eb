"""Operands for the ops of mlp, and those as functions of a list of tensors."""

import torch
import torch.nn.functional as F

from fusepass.kernels.mlp.reference import hidden_tensor, normalized, reference
from fusepass.ops import _mlp, _mlp_hidden, _projections
from helpers.cases import Scenario
from helpers.support import DEVICE, TF32_ERROR

SWIGLU = "norm_weight norm_bias value_weight"
BIASES = "up_bias down_bias"
GATE = "norm_weight norm_bias value"


def operands(leading, dim, hidden, out, dtype, optional):
    """x, both weights, and those that are named in `optional`. `keep` is a dropout mask that rows share."""
    shapes = {"x": (*leading, dim), "up_weight": (hidden, dim), "down_weight": (out, hidden)}
    others = {"norm_weight": (dim,), "norm_bias": (dim,), "up_bias": (hidden,), "value_weight": (hidden, dim)}
    others |= {"value_bias": (hidden,), "value": (*leading, hidden), "down_bias": (out,), "scale": (out,)}
    others |= {"keep": (*leading[-1:], out), "residual": (*leading, out)}
    shapes |= {name: others[name] for name in optional.split()}
    made = {name: torch.randn(shape, device=DEVICE) for name, shape in shapes.items()}
    made |= {name: made[name] * shapes[name][1] ** -0.5 for name in made.keys() & {"up_weight", "value_weight"}}
    made["down_weight"] *= hidden**-0.5
    return {name: tensor > -1 if name == "keep" else tensor.to(dtype) for name, tensor in made.items()}


def mlp(name, dtype, leading, widths, activation, optional, norm="layer", precision=None, to_x=False, **settings):
    """A scenario for the mlp op. `widths` are C, H and O. With `to_x`, x is the residual."""
    names = list(operands((1,), 1, 1, 1, dtype, optional))

    def named(tensors):
        return dict(zip(names, tensors, strict=True)) | ({"residual": tensors[0]} if to_x else {})

    def direct(*tensors):
        form = {"norm": norm, "activation": activation, "precision": precision}
        return _mlp.call(named(tensors), eps=1e-5, working=dtype, dtype=dtype, **form)

    def eager(*tensors):
        return reference(named(tensors), activation, norm)

    def tensors():
        return list(operands(leading, *widths, dtype, optional).values())

    return Scenario(f"mlp {name}", eager, direct, tensors, floor=TF32_ERROR * (precision == "high"), **settings)


def hidden(name, dtype, sizes, activation, optional, **settings):
    """A scenario for a wide MLP's op. `sizes` are the tokens, C and H."""
    names = [key for key in operands((1,), 1, 1, 1, dtype, optional) if key != "down_weight"]

    def direct(*tensors):
        return _mlp_hidden.call(dict(zip(names, tensors, strict=True)), activation)

    def eager(*tensors):
        return hidden_tensor(dict(zip(names, tensors, strict=True)), activation, "none")

    def tensors():
        return list(map(operands(sizes[:1], *sizes[1:], 1, dtype, optional).get, names))

    return Scenario(f"mlp hidden {name}", eager, direct, tensors, trains=False, **settings)


def projections(name, dtype, leading, dim, heights, norm="layer", precision=None, **settings):
    """A scenario for the projections op. Only the last layer has a bias."""

    def layers(parameters):
        *weights, bias = parameters
        return [(weight, bias if weight is weights[-1] else None) for weight in weights]

    def direct(x, weight, *parameters):
        form = {"working": dtype, "norm": norm, "precision": precision}
        results = _projections.call(x, weight, None, layers(parameters), eps=1e-5, **form)
        return tuple(result.contiguous() for result in results)

    def eager(x, weight, *parameters):
        z = normalized({"x": x, "norm_weight": weight}, norm)
        return tuple(F.linear(z, *layer) for layer in layers(parameters))

    def tensors():
        weights = [torch.randn(height, dim, device=DEVICE) * dim**-0.5 for height in heights]
        x, weight, bias = (torch.randn(shape, device=DEVICE) for shape in ((*leading, dim), dim, heights[-1]))
        return [tensor.to(dtype) for tensor in (x, weight, *weights, bias)]

    floor = TF32_ERROR * (precision == "high")
    return Scenario(f"mlp projections {name}", eager, direct, tensors, floor=floor, **settings)
