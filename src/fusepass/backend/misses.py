"""Says what hides the sites of a known model that is compiled without `compile_blocks`.

No pattern can report these: a call of the model's own kernel leaves nothing to match, and each chunk of a loop fuses.
"""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.fx import GraphModule, Node

from fusepass._torch import dynamo_frame
from fusepass._torch.dynamo_graph import SDPA
from fusepass.backend.scope import current_block
from fusepass.graph.trace.ir import call_name, calls
from fusepass.report import BLOCK, Site, definition_of

_REMEDY = "fusepass.compile_blocks(model)"
_ONCE_IN_A_CHUNK = frozenset({"softmax", "einsum", SDPA})


def find_misses(module: GraphModule) -> list[Site]:
    """A row for each listed class and each cause, in the graph that Dynamo has just traced."""
    from fusepass.backend.blocks.discovery import switches_of  # that package imports the backend

    if current_block.get():
        return []
    parts = {type(part): part for model in dynamo_frame.modules() for part in model.modules()}
    entries = {cls: switches_of(part) for cls, part in parts.items()}
    listed = {cls: entry for cls, entry in entries.items() if entry and (entry.needs or entry.attributes)}
    if not listed:
        return []
    causes = dict.fromkeys([*_in_the_graph(module, listed), *_at_the_break(listed)])
    return list(dict.fromkeys(_row(cls, cause) for cls, cause in causes))


def _row(cls: type[nn.Module], cause: str) -> Site:
    """It names the class that defines `forward`, since a graph break does not tell its subclasses apart."""
    name = next(base.__name__ for base in cls.__mro__ if "forward" in vars(base))
    return Site(BLOCK, definition_of(cls.forward), f"{name} {cause}")


def _in_the_graph(module: GraphModule, listed: Mapping[type[nn.Module], Any]) -> Iterator[tuple[type[nn.Module], str]]:
    """The classes that call a kernel of their own, or reach one line several times in one call."""
    seen: Counter[tuple[Any, ...]] = Counter()
    for node in calls(module):
        call, cls = _innermost(node, listed)
        if cls is None:
            continue
        if kernel := dynamo_frame.foreign_kernel(node):
            yield cls, f"calls the model's own kernel `{kernel}`, which hides its sites: {_REMEDY} turns that off"
        elif call_name(node) in _ONCE_IN_A_CHUNK and node.stack_trace:
            place = call, node.target, node.stack_trace
            seen[place] += 1
            if seen[place] == 2:
                yield cls, f"loops over chunks, which ties the graph to its length: {_REMEDY} serves all lengths"


def _innermost(node: Node, listed: Mapping[type[nn.Module], Any]) -> tuple[str, type[nn.Module] | None]:
    """The last call of a listed class on the way to the node: a name for the call, and the class."""
    return next(((call, cls) for call, cls in reversed(dynamo_frame.module_calls(node)) if cls in listed), ("", None))


def _at_the_break(listed: Mapping[type[nn.Module], Any]) -> Iterator[tuple[type[nn.Module], str]]:
    """The innermost class, if any, in whose `forward` the graph ends at a call that Dynamo cannot look into."""
    for file, line in reversed(dynamo_frame.stack_of_untraceable_call()):
        for cls, entry in listed.items():
            code = getattr(inspect.unwrap(cls.forward), "__code__", None)
            if code and code.co_filename == file and any(line == own for *_, own in code.co_lines()):
                if entry.needs:
                    yield cls, f"calls the model's own kernel, at which the graph breaks: {_REMEDY} turns that off"
                else:
                    yield (
                        cls,
                        f"calls an extension, which cuts the sites around it: {_REMEDY} puts PyTorch in its place",
                    )
                return
