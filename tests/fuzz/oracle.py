"""Runs a program in eager, in float64 and through fusepass, and compares all that a caller can see."""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.nn.functional as F
from helpers.cases.attention import AS_IF_LARGE
from helpers.layouts import laid_out
from helpers.memory import poisoning, within_bounds
from helpers.support import (
    BF16,
    DEVICE,
    FLOOR,
    CastsToFloat64,
    assert_same_bits,
    memory_order,
    rewritten,
)
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

import fusepass
from fusepass.graph.refusal import FallbackWarning
from fusepass.kernels.runtime import launch_plan
from fusepass.patterns.attention import profitability
from fuzz.spellings import PATTERN_OF

DRAWS = 8  # of the inputs. The error of a few numbers scatters, so one that is over its bound is measured on more


class AtenOnly(TwoTensor):
    """Like a quantised tensor, it has no meaning for an op that it does not know."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs):
        if function.namespace == "fusepass":
            raise NotImplementedError(function)
        return TwoTensor.__torch_dispatch__(function, types, args, kwargs)


@dataclass
class Run:
    tensors: dict = field(default_factory=dict)
    facts: dict = field(default_factory=dict)  # these must be equal


def _learned(program, tensors):
    constant = {"fraction", "twin", "added"}
    return [n for n, x in tensors.items() if x.is_floating_point() and not constant & set(program.specs[n][1])]


def _written(program):
    tensors = program.arguments()
    versions = {name: x._version for name, x in tensors.items()}
    with torch.no_grad():
        program.function()(**tensors)
    return {name for name, x in tensors.items() if x._version != versions[name]}


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _unread(program, growth):
    """The names of the inputs and outputs that eager's backward does not read."""
    saved = set()

    def pack(tensor):
        saved.update(map(_memory, (tensor.a, tensor.b) if isinstance(tensor, TwoTensor) else (tensor,)))
        return tensor.detach()

    function = program.function(sdpa=F.scaled_dot_product_attention)  # the default backend also reads its result
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        tensors = run(program, function, growth=growth).tensors
    return {name for name, x in tensors.items() if "put" in name.split()[0] and _memory(x) not in saved}


@contextmanager
def _zeroed(tensors):
    """Unseen by autograd, as by a write through numpy."""
    contents = [(x.untyped_storage(), x.untyped_storage().clone()) for x in tensors]
    for storage, _ in contents:
        storage.fill_(0)
    yield
    for storage, content in contents:
        storage.copy_(content)


def run(program, function, seed=0, growth=0, wide=False, spoiled=()):
    """The inputs and outputs that are named as `spoiled` hold other values during the backward."""
    tensors, leaves, found = program.arguments(seed, growth, wide), {}, Run()
    draw = torch.Generator().manual_seed(seed + 1)

    def like(x, layout="plain"):
        return laid_out(torch.randn(x.shape, generator=draw).bfloat16().to(x), layout)

    autocast = torch.autocast(DEVICE, BF16, enabled="autocast" in program.modes and not wide)
    tangents = "tangents" in program.modes
    with torch.set_grad_enabled(bool(program.gradients)), forward_ad.dual_level() if tangents else nullcontext():
        written = _written(program) if program.gradients else ()
        for name in _learned(program, tensors):
            if tangents:
                tensors[name] = forward_ad.make_dual(tensors[name].contiguous(), like(tensors[name]))
            elif name in written:  # a leaf may not be
                leaves[name] = tensors[name].clone().requires_grad_()
                tensors[name].copy_(leaves[name])
            elif program.gradients:
                leaves[name] = tensors[name].requires_grad_()
        given = {n: AtenOnly(x, -x) if "subclass" in program.specs[n][1] else x for n, x in tensors.items()}
        versions = [x._version for x in tensors.values()]
        forward_mode = tangents or "forward_ad" in program.body  # torch can crash on it under a dispatch mode
        with CastsToFloat64() if wide and not forward_mode else autocast:
            outputs = tree_leaves(function(*given.values()))
        found.facts["types"] = list(map(type, outputs))
        parts = (part for x in outputs for part in ((x.a, x.b) if isinstance(x, TwoTensor) else (x,)))
        named = {f"output {n}": x for n, x in enumerate(parts)}
        found.tensors = named | {f"input {name}": x for name, x in tensors.items()}
        memories = [_memory(x) for x in found.tensors.values() if x.numel()]
        found.facts["aliases"] = list(map(memories.index, memories))
        found.facts["written"] = [x._version != before for x, before in zip(tensors.values(), versions, strict=True)]
        found.facts["requires_grad"] = [x.requires_grad for x in found.tensors.values()]
        found.facts["memory orders"] = [_order(x) for x in named.values()]
        if ends := [x for x in (*named.values(), *(tensors[name] for name in sorted(written))) if x.requires_grad]:
            seeds = [like(x, program.gradients) for x in ends]
            with _zeroed(map(found.tensors.get, spoiled)):
                how = {"materialize_grads": True, "create_graph": program.gradients == "transposed"}
                gradients = torch.autograd.grad(ends, list(leaves.values()), seeds, **how)
            found.tensors |= {f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}
        if tangents:
            duals = {f"tangent of {name}": forward_ad.unpack_dual(x).tangent for name, x in named.items()}
            found.tensors |= {name: x for name, x in duals.items() if x is not None}
        found.tensors = {name: x.detach() for name, x in found.tensors.items()}
    found.facts["tensors"] = {name: (x.shape, x.dtype, x.device) for name, x in found.tensors.items()}
    return found


def _order(x):
    return memory_order(x) if all(x.stride()) else None


def eager_accepts(program, growth=0):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for wide in (False, True):
                run(program, program.function(), growth=growth, wide=wide)
    except Exception:
        return False
    return True


def _errors(program, compiled, seed, growth, exact):
    """For each tensor, the squares of our error, of eager's, and of what the floor is a share of."""
    # Inductor's own backward may read any input, and a checkpoint reads its closure without saving it.
    spoils = program.gradients and "inductor" not in program.modes and "checkpoint" not in program.body
    ours = run(program, compiled, seed, growth, spoiled=_unread(program, growth) if spoils else ())
    eager, truth = (run(program, program.function(), seed, growth, wide) for wide in (False, True))
    for name, fact in eager.facts.items():
        assert ours.facts[name] == fact, f"{name}: {ours.facts[name]}, and in eager {fact}"
    # A gradient that is zero in exact arithmetic is judged on the scale of the others.
    scales = [x.nan_to_num(0, 0, 0).square().mean().cpu() for name, x in truth.tensors.items() if "gradient" in name]
    scales = [scale for scale in scales if scale > 1e-24 * max(scales)]  # less is rounding in float64
    typical = float(torch.stack(scales).median()) if scales else 0.0
    errors = {}
    for name, theirs in eager.tensors.items():
        mine, finite = ours.tensors[name], theirs.isfinite()
        # An output of integers counts too, since a cast to them can flip on a rounding.
        is_computed = theirs.is_floating_point() or name.startswith("output")
        if not is_computed or (exact() and "put" in name.split()[0]):
            assert_same_bits(mine.contiguous(), theirs.contiguous())
            continue
        for kind in (torch.isnan, torch.isposinf, torch.isneginf):
            assert torch.equal(kind(mine), kind(theirs)), f"{name}: {kind.__name__} differs from eager's"
        mine, theirs, true = (x[finite].double() for x in (mine, theirs, truth.tensors[name]))
        squares = [float(x.square().sum()) for x in (mine - true, theirs - true, true)]
        squares[2] += typical * true.numel() * ("gradient" in name)
        errors[name] = torch.tensor(squares, dtype=torch.float64)
    return errors


def _floor(program):
    """That of the coarsest dtype in the program."""
    text = f"{program.dtype} {program.inputs} {program.body} {'bfloat16' * ('autocast' in program.modes)}"
    return max((floor for dtype, floor in FLOOR.items() if str(dtype)[6:] in text), default=1e-12)


def _compare(program, compiled, growth, exact):
    totals, floor = {}, _floor(program)
    for seed in range(DRAWS):
        for name, squares in _errors(program, compiled, seed, growth, exact).items():
            totals[name] = totals.get(name, 0) + squares
        roots = {name: total.sqrt().tolist() for name, total in totals.items()}
        if not (over := {name: e[:2] for name, e in roots.items() if e[0] > 2 * e[1] + floor * e[2]}):
            return
    raise AssertionError(f"our errors and eager's: {over}")


def _compiled(program, fuses):
    function, force, dynamic = program.function(), "sdpa" not in program.modes, "dynamic" in program.modes
    if "inductor" in program.modes:
        disable = () if fuses else set(PATTERN_OF.values())
        backend = fusepass.make_backend(force=force, interpret=True, disable=disable)
        return torch.compile(function, backend=backend, dynamic=dynamic)
    if fuses:
        return rewritten(function, force, dynamic=dynamic)
    return torch.compile(function, backend="eager", dynamic=dynamic)


def _sdpa_at_any_size():
    limits = {"_WIDTHS": range(129), "_LEAST_LENGTH": 2, "_LEAST_SCORES": 2}
    return mock.patch.multiple(profitability, has_cudnn=lambda device: True, **limits)


@contextmanager
def _as_if_large(program):
    """In the mode `large`, attention takes its paths for large calls, and plans its launches anew."""
    with ExitStack() as stack:
        for patch in [*AS_IF_LARGE, (launch_plan, "_plans", {})] * ("large" in program.modes):
            stack.enter_context(mock.patch.object(*patch))
        yield


def _check(program, fuses):
    torch.compiler.reset()
    compiled = _compiled(program, fuses)
    with fusepass.record() as report, poisoning(), within_bounds(), _sdpa_at_any_size(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", FallbackWarning)

        def exact():
            rounds_anew = "inductor" in program.modes or "value=" in program.body  # Dynamo splits such an addcmul
            return not rounds_anew and all("bit-exact" in site.detail for site in report.fused)

        with _as_if_large(program):
            _compare(program, compiled, 0, exact)
            if "dynamic" in program.modes and eager_accepts(program, 3):
                _compare(program, compiled, 3, exact)
    return report


def _is_whole(site):
    """A copy into a target may stay."""
    return "declined" not in site.detail or "target" in site.detail


def check(program):
    """Gives the report, or None if torch.compile gets the program wrong even when nothing fuses."""
    try:
        report = _check(program, fuses=True)
    except Exception as error:
        try:
            _check(program, fuses=False)
        except Exception:
            return None
        raise error
    if not program.edit:
        whole = [site for site in report.fused if site.pattern == PATTERN_OF[program.pattern] and _is_whole(site)]
        assert whole and not report.declined, f"it did not fuse:\n{report}"
        has_layers = all(part in whole[0].detail for part in ("norm, Q, K, V", "output layer"))
        assert has_layers or program.pattern != "attention_layers", f"its layers did not fuse:\n{report}"
    return report
