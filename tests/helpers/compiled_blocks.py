"""For the tests of `compile_blocks`: small stacks, and a stand-in for inductor that counts graphs and their runs."""

import torch
from torch import nn

from fusepass.backend.blocks.call import CompiledBlock
from helpers.support import DEVICE

WIDTH = 8


class Graphs(list):
    """The graphs that inductor would get. They run as they are."""

    def __init__(self, monkeypatch):
        self.runs, self.configs = 0, []

        def inductor(wrapper, module, inputs, **settings):
            def run(*args):
                self.runs += 1
                return module.forward(*args)

            self.append(module)
            self.configs.append(wrapper.config)
            return run

        monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", inductor)


class Layer(nn.Module):
    def __init__(self, hidden=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).abs())


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.to(DEVICE)

    def forward(self, x, *args, **kwargs):
        for layer in self.layers:
            x = layer(x, *args, **kwargs).sin()
        return x


def tokens(length=5, batch=2):
    return torch.randn(batch, length, WIDTH, device=DEVICE)


def compiled_names(model):
    return [name for name, part in model.named_modules() if isinstance(part._compiled_call_impl, CompiledBlock)]
