"""Times fusepass's own share of a cold compile of Llama, and how it grows with the graph. It needs no GPU."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule

import fusepass
from fusepass import backend
from fusepass.backend import driver
from fusepass.options import Options

LAYERS = 32


def llama(layers: int) -> Callable[[], Any]:
    """One call of a narrow model, so that ten times the layers still fit and run quickly."""
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=layers, use_cache=False, **sizes)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModel.from_config(config, attn_implementation="eager", dtype=torch.bfloat16).eval()
        tokens = torch.arange(16)[None]
    return lambda: model(tokens)[0]


class _Timed:
    """Stands in for `driver.fuse`: the shadow trace, the matching and the rewrite."""

    nodes, seconds = 0, 0.0

    def __call__(self, module: GraphModule, options: Options) -> list[fusepass.Site]:
        self.nodes, start = len(module.graph.nodes), time.perf_counter()
        sites = driver.fuse(module, options)
        self.seconds += time.perf_counter() - start
        return sites


def measure(layers: int, compiles: bool, training: bool = False) -> tuple[_Timed, float]:
    """Times the matching, and the whole first call. Unless it `compiles`, that stops short of inductor."""
    torch.compiler.reset()
    call, timed = llama(layers), _Timed()
    hand_over = backend.compile_fused if compiles else lambda module, *rest: module.forward
    with mock.patch.multiple(backend, fuse=timed, compile_fused=hand_over), torch.set_grad_enabled(training):
        start = time.perf_counter()
        with fusepass.record() as report:
            result = torch.compile(call, backend=fusepass.make_backend(interpret=True), fullgraph=True)()
        if training:
            result.sum().backward()
        seconds = time.perf_counter() - start
    if len(report.fused) != layers:
        raise SystemExit(f"not every layer fused\n{report}")
    return timed, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--training", action="store_true")
    training = parser.parse_args().training
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=caches)
        timed, seconds = measure(LAYERS, True, training)
    share = timed.seconds / (seconds - timed.seconds)
    print(f"A cold compile of {LAYERS} layers takes {seconds:.1f} s. Matching adds {timed.seconds:.2f} s: {share:.1%}.")
    for layers in (LAYERS, 3 * LAYERS, 10 * LAYERS):
        timed, _ = measure(layers, False, training)
        each = timed.seconds / timed.nodes * 1e3
        print(f"{layers} layers, {timed.nodes} nodes: {timed.seconds:.2f} s, {each:.3f} ms a node", flush=True)


if __name__ == "__main__":
    main()
