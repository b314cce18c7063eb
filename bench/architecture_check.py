"""Holds one model to the numerics contract, and finds the attention that the report is silent about."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from architecture_cases import BATCH, LENGTH, Case, kept_positions
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusepass
from fusepass.backend.driver import fuse
from fusepass.backend.fallback import attempt
from fusepass.backend.retracing import join_graph
from fusepass.options import Options
from fusepass.report import Site, publish, short

FLOORS = {"float32": 5e-6, "float16": 3e-4, "bfloat16": 2e-3}
_CALLS = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
_BEYOND_ATTENTION = {"linear", "addmm", "conv1d", "conv2d", "layer_norm", "rsqrt", "embedding", "topk", "softmax"}


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).strip("_") if node.op.startswith("call") else ""


def _sources(node: Node) -> list[Node]:
    """A node's arguments, and the assignments to its slices."""
    return [*node.all_input_nodes, *(user for user in node.users if _name(user) == "setitem" and user.args[0] is node)]


def _reaches_product(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> bool:
    seen, pending = {start}, [start]
    while pending:
        for node in set(neighbours(pending.pop())) - seen:
            if _name(node) in _PRODUCTS:
                return True
            seen.add(node)
            if _name(node) not in _BEYOND_ATTENTION | _CALLS:
                pending.append(node)
    return False


def count_attention(module: GraphModule) -> int:
    """The calls of SDPA and the softmaxes between two products. It shares no code with the matcher."""
    nodes = [node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes]
    softmaxes = [node for node in nodes if _name(node) == "softmax"]
    written_out = [n for n in softmaxes if _reaches_product(n, _sources) and _reaches_product(n, lambda n: n.users)]
    return len(written_out) + sum(_name(node) in _CALLS for node in nodes)


@dataclass(eq=False)
class Backend:
    """fusepass with `force`, which notes its sites and what it misses."""

    inductor: bool
    sites: list[Site] = field(default_factory=list)
    missed: int = 0

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        def work() -> list[Site]:
            join_graph(module)
            return fuse(module, Options(force=True, interpret=True))

        expected = count_attention(module)
        with fusepass.record() as report:
            if self.inductor:
                compiled = fusepass.make_backend(force=True, interpret=True)(module, example_inputs)
            else:
                publish(attempt(module, work).sites)
                compiled = module.forward
        sites = report.fused + report.declined
        self.sites += sites
        self.missed += max(0, expected - sum(site.pattern == "attention" for site in sites))
        return compiled


class _CastsToFloat64(TorchDispatchMode):
    """Keeps a model's own casts, such as that of its softmax to float32, from rounding the reference."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs["dtype"] = torch.float64
        return func(*args, **kwargs)


def _results(case: Case, device: str, dtype: torch.dtype, gradients: bool, backend: Any = None) -> list[Tensor]:
    """The outputs at the kept positions, and the parameters' gradients as one tensor, on the CPU."""
    model, inputs = copy.deepcopy(case.model).to(device, dtype), dict(case.inputs)
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            inputs[name] = value.to(device, dtype if value.is_floating_point() else None, copy=True)
    torch.compiler.reset()
    torch.manual_seed(0)
    function = torch.compile(model, backend=backend, dynamic=False) if backend else model
    with torch.set_grad_enabled(gradients), _CastsToFloat64() if dtype == torch.float64 else nullcontext():
        leaves = tree_leaves(function(**inputs))
    outputs = [leaf.cpu() for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if "attention_mask" in inputs:
        outputs = [t[kept_positions()] if t.shape[:2] == (BATCH, LENGTH) else t for t in outputs]
    if gradients and (roots := [t for t in outputs if t.requires_grad]):
        draw = torch.Generator().manual_seed(1)
        loss = sum((t * torch.randn(t.shape, generator=draw).bfloat16().to(t)).sum() for t in roots)
        found = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], materialize_grads=True)
        outputs.append(torch.cat([gradient.flatten() for gradient in found]).cpu())
    return [t.detach() for t in outputs]


def _difference(results: list[Tensor], eagers: list[Tensor], truths: list[Tensor], floor: float) -> str:
    """How the results break the contract, if they do."""
    if [(t.shape, t.dtype) for t in results] != [(t.shape, t.dtype) for t in eagers]:
        return "the results' shapes or dtypes are not eager's"
    for number, (result, eager, truth) in enumerate(zip(results, eagers, truths, strict=True), 1):
        which, finite = f"result {number} of {len(results)}", eager.isfinite()
        if not torch.equal(result.isfinite(), finite):
            return f"{which} has NaN or inf in other places than eager's"
        ours, theirs = (float((t[finite].double() - truth[finite]).norm()) for t in (result, eager))
        if ours > 2 * theirs + floor * (norm := float(truth[finite].norm())):
            return f"{which} is {ours / (norm or 1):.2g} from float64, and eager's {theirs / (norm or 1):.2g}"
    return ""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def references(case: Case, device: str, dtype: str, gradients: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Eager's results, and those in float64. On a GPU, SDPA's other backends differ on rows without a key."""
    with sdpa_kernel(SDPBackend.MATH) if device == "cuda" else nullcontext():
        eagers, truths = (_results(case, device, wide, gradients) for wide in (getattr(torch, dtype), torch.float64))
    if not eagers or [t.shape for t in eagers] != [t.shape for t in truths]:
        raise ValueError("it has no results that can be compared with float64")
    for eager, truth in zip(eagers, truths, strict=True):
        if eager.isnan().any() or not truth[eager.isfinite()].isfinite().all():
            raise ValueError("eager gives NaN, or float64 overflows")
    return eagers, truths


def compare(
    case: Case, expected: tuple[list[Tensor], list[Tensor]], device: str, dtype: str, gradients: bool, inductor: bool
) -> dict[str, Any]:
    """The model's row. What also goes wrong in torch.compile without fusepass is not held against it."""

    def problem(backend: Any) -> tuple[str, str] | None:
        try:
            results = _results(case, device, getattr(torch, dtype), gradients, backend)
        except Exception as error:
            return "fails", describe(error)
        difference = _difference(results, *expected, FLOORS[dtype])
        return ("differs", difference) if difference else None

    ours = Backend(inductor)
    found = problem(ours)
    attention = [site for site in ours.sites if site.pattern == "attention"]
    declines = [site.reason for site in attention if site.reason]
    if failures := [site.reason for site in ours.sites if site.pattern == "all"]:
        outcome, detail = "fails", failures[0]
    elif found:
        plain = problem("inductor" if inductor else "eager")
        is_torchs = plain and plain[0] == found[0] and "CUDA error" not in found[1]
        outcome, detail = ("torch.compile fails", f"{found[1]}; without fusepass, {plain[1]}") if is_torchs else found
    elif declines:
        outcome, detail = "declines", declines[0]
    else:
        outcome, detail = "fuses" if attention else "no attention site", ""
    sites = [
        {"pattern": site.pattern, "source": short(site.source), "reason": site.reason, "form": site.detail}
        for site in ours.sites
    ]
    return {"outcome": outcome, "detail": detail, "missed": ours.missed, "sites": sites}
