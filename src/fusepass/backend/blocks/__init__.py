"""`compile_blocks`: compiles each kind of repeated block of a model once, for any length.

discovery.py   finds the blocks
known.py       the table of published models: which switches select their plain PyTorch code
switches.py    what an entry of that table means, and `register_block`
compiled.py    the graphs that a kind of block shares, and the calls for which it has none
call.py        a block's call: its hooks, its switches, and then a graph or the model's own path
kv_cache.py    lets the layers of a transformers model share their graphs, though each has its own entry in the cache
"""

from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from fusepass._torch import compiler, modules
from fusepass.backend.blocks.call import CompiledBlock
from fusepass.backend.blocks.compiled import BlockBackend, Kind, without_collections
from fusepass.backend.blocks.discovery import find_blocks, kind_of
from fusepass.options import parse, resolve

Model = TypeVar("Model", bound=nn.Module)


@without_collections()
def compile_blocks(
    model: Model,
    *,
    mode: str | None = None,
    disable: Iterable[str] | None = None,
    precision: str | None = None,
    force: bool | None = None,
    interpret: bool | None = None,
    **unknown: object,
) -> Model:
    """Has the model's repeated blocks run through fusepass, and gives the model. The code between them stays eager.

    Each kind of block is compiled at its first call. A block of a known model is called without its own kernels, chunks
    and writes in place wherever ours take their place. Blocks that are compiled already stay as they are, and a copy
    or a pickle of the model is not compiled. `mode` is torch.compile's, and the other options are `make_backend`'s.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compile_blocks takes an nn.Module, not {type(model).__name__}")
    keywords = parse({"disable": disable, "precision": precision, "force": force, "interpret": interpret, **unknown})
    resolve(keywords, {})  # for its error: a bad variable would otherwise count as a failure to compile
    try:
        options = compiler.options_of_mode(mode)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"mode: {error}") from None
    backend = BlockBackend(keywords)
    kinds: dict[object, Kind] = {}
    for block, switches in find_blocks(model):
        if (key := kind_of(block)) not in kinds:
            kinds[key] = Kind(type(block), switches, backend, options)
        modules.replace_call(block, CompiledBlock(block, kinds[key]))
    return model
