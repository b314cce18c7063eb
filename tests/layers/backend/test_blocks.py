"""`compile_blocks` on any module: which blocks it finds, how often it compiles, and what stays as it was."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers.compiled_blocks import WIDTH, Graphs, Layer, Stack, compiled_names, tokens
from helpers.support import DEVICE
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass.graph.refusal import FallbackWarning

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


@pytest.fixture
def graphs(monkeypatch):
    return Graphs(monkeypatch)


def pair(make=Layer, count=3, **options):
    """A compiled stack, and an eager one with the same weights."""
    eager = Stack(make() for _ in range(count))
    return fusepass.compile_blocks(copy.deepcopy(eager), **options), eager


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        raise NotImplementedError


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x * self.weight


def layers(count=2):
    return [Layer() for _ in range(count)]


def normalized():
    layer = Layer()
    nn.utils.parametrizations.weight_norm(layer.up)
    return layer


def experts():
    return Holder(attention=Layer(4), router=nn.Linear(WIDTH, 2), experts=nn.ModuleList(layers()))


def stage():
    return nn.Sequential(*layers(), nn.Linear(WIDTH, WIDTH))


LAYOUTS = {
    "list": (lambda: Holder(embed=Layer(3), all=nn.ModuleList(layers())), "all.0 all.1"),
    "sequential": (lambda: nn.Sequential(nn.Linear(2, WIDTH), Layer(3), Layer(4), nn.ReLU()), "1 2"),
    "dict": (lambda: Holder(all=nn.ModuleDict({"a": Layer(3), "b": Layer(4)})), "all.a all.b"),
    "attributes": (lambda: Holder(first=Layer(), second=Layer(), head=Layer(3)), "first second"),
    "stages": (lambda: Stack([stage(), stage()]), "layers.0.0 layers.0.1 layers.1.0 layers.1.1"),
    "experts": (
        lambda: nn.Sequential(experts(), experts()),
        "0.attention 0.experts.0 0.experts.1 1.attention 1.experts.0 1.experts.1",
    ),
    "shared": (lambda: nn.Sequential(*[Layer()] * 3), "0"),
    "first differs": (lambda: Stack([Layer(3), *layers()]), "layers.0 layers.1 layers.2"),
    "no parts": (lambda: Stack([Bare(), Bare(), nn.Linear(2, 2)]), "layers.0 layers.1"),
    "torch's": (lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, 2, 4), 2), "layers.0 layers.1"),
    "parallel": (lambda: nn.DataParallel(Stack(layers())), "module.layers.0 module.layers.1"),
    "wrapped stack": (
        lambda: Holder(trunk=torch.compile(Stack(layers()))),
        "trunk._orig_mod.layers.0 trunk._orig_mod.layers.1",
    ),
    "wrapped layer": (lambda: Stack([torch.compile(Layer()), Layer()]), "layers.1"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_blocks_that_are_found(layout):
    make, names = LAYOUTS[layout]
    assert compiled_names(fusepass.compile_blocks(make())) == names.split()


@needs_torchscript
def test_torchscript_is_left_alone():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(WIDTH, WIDTH)))
    assert compiled_names(fusepass.compile_blocks(nn.Sequential(*layers(), scripted))) == ["0", "1"]
    with pytest.warns(UserWarning, match="no repeated blocks"):
        fusepass.compile_blocks(scripted)


def test_a_model_without_blocks_is_told():
    with fusepass.record() as report, pytest.warns(UserWarning, match="Layer has no repeated blocks") as caught:
        assert not compiled_names(fusepass.compile_blocks(Layer()))
    assert caught[0].filename == __file__ and "no repeated blocks" in report.declined[0].reason


def test_a_model_that_is_compiled_whole_is_told_and_still_runs(graphs):
    eager, x = Stack(layers()), tokens()
    model = torch.compile(copy.deepcopy(eager), backend="fusepass", fullgraph=True)
    with pytest.warns(UserWarning, match="Stack is compiled as a whole"):
        fusepass.compile_blocks(model)
    assert_close(model(x), eager(x))
    assert graphs.runs == 1


@pytest.mark.parametrize("first", [5, WIDTH, 2], ids=["any", "the width", "the batch"])
def test_one_graph_serves_all_layers_and_lengths(graphs, first):
    model, eager = pair()
    for x in tokens(first), tokens(7), tokens(30, batch=3):
        assert_close(model(x), eager(x))
    assert (len(graphs), graphs.runs) == (1, 9) and "sin" not in graphs[0].code


def test_each_kind_has_its_graph(graphs):
    model, x = Stack([Layer(3), *layers(), Layer(3)]), tokens()
    expected = model(x)
    assert_close(fusepass.compile_blocks(model)(x), expected)
    assert (len(graphs), graphs.runs) == (2, 4)


def test_the_module_is_as_it_was_and_a_second_call_changes_nothing(graphs):
    model, eager = pair()
    model(tokens())
    calls = [layer._compiled_call_impl for layer in model.layers]
    assert fusepass.compile_blocks(model, mode="max-autotune") is model
    assert calls == [layer._compiled_call_impl for layer in model.layers]
    assert repr(model) == repr(eager) and list(model.state_dict()) == list(eager.state_dict())
    assert vars(model.layers[0]).keys() - vars(eager.layers[0]).keys() == {"_compiled_call_impl"}
    other, x = Stack(layers(3)), tokens()
    model.load_state_dict(other.state_dict(), assign=True)
    assert_close(model(x), other(x))
    assert len(graphs) == 1


@pytest.mark.parametrize("late", [False, True], ids=["before", "after the first call"])
@pytest.mark.parametrize("name", ["layers.1", "layers.1.up"])
@pytest.mark.slow
def test_hooks_on_one_block(graphs, name, late):
    models, x = pair(), tokens()
    if late:
        models[0](x)
    plain, handles = models[1](x), []
    for part in (model.get_submodule(name) for model in models):
        handles.append(part.register_forward_pre_hook(lambda module, args: args[0] * 2))
        handles.append(part.register_forward_hook(lambda module, args, result: result + 1))
    graphs.runs = 0
    assert_close(models[0](x), models[1](x))
    assert graphs.runs == 3 and len(graphs) == (2 if name.endswith("up") else 1)
    for handle in handles:
        handle.remove()
    assert_close(models[0](x), plain)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layers.1", "layers.1.up"])
def test_hooks_that_watch(graphs, name):
    x, logs = tokens().requires_grad_(), []
    for model in pair():
        logs.append(log := [])
        part = model.get_submodule(name)
        part.register_forward_hook(lambda module, args, result, log=log: log.append(result.detach()))
        part.register_full_backward_hook(lambda module, inputs, outputs, log=log: log.append(inputs[0]))
        with torch.enable_grad():
            for _ in range(2):
                model(x).sum().backward()
    assert len(logs[0]) == 4 and graphs.runs >= 4
    assert_close(*logs)


@pytest.mark.slow
def test_an_activation_that_a_hook_takes_gets_its_gradient(graphs):
    x, gradients = tokens(), []
    for model in pair():
        taken = []
        model.layers[1].up.register_forward_hook(lambda module, args, result, taken=taken: taken.append(result))
        with torch.enable_grad():
            gradients.append(torch.autograd.grad(model(x).sum(), taken))
    assert_close(*gradients)
    assert graphs.runs == 2  # of the three layers


class Copied(Layer):
    def __getstate__(self):
        return dict(vars(self))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"fusepass" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("make", [Layer, Copied])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.slow
def test_a_copy_runs_its_own_weights(graphs, duplicate, make):
    (model, eager), x = pair(make), tokens()
    model(x)
    twin, expected = duplicate(model), eager(x)
    for changed in twin, eager:
        changed.layers[1].up.weight.mul_(3)
    assert_close((twin(x), model(x)), (eager(x), expected))
    assert not compiled_names(twin) and len(compiled_names(fusepass.compile_blocks(twin))) == 3


def test_a_replica_runs_its_own_weights():
    (model, eager), x = pair(), tokens()
    replica = model.layers[0]._replicate_for_data_parallel()
    replica.up, replica.down = eager.layers[1].children()
    assert_close(replica(x), eager.layers[1](x))


@pytest.mark.slow
def test_parametrized_layers(graphs):
    (model, eager), x = pair(normalized), tokens()
    assert_close((model(x), copy.deepcopy(model)(x)), (eager(x), eager(x)))
    assert graphs.runs == 3


@pytest.mark.slow
def test_training_and_evaluation(graphs):
    models, x = pair(lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(), Layer())), tokens()
    for training in True, False, True:
        results = []
        for model in models:
            torch.manual_seed(1)
            results.append((model.train(training)(x), model.state_dict()))
        assert_close(*results)
    assert (len(graphs), graphs.runs) == (2, 9)


class Broken(Layer):
    def forward(self, x):
        x = self.up(x)
        torch._dynamo.graph_break()
        return self.down(x.tanh())


@pytest.mark.slow
@pytest.mark.parametrize("make", [Layer, Broken])
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant checkpoint"])
def test_gradients(reentrant, make):
    x, results = tokens().requires_grad_(), []
    with torch.enable_grad(), torch.compiler.set_stance(force_backend="aot_eager"):
        for model in pair(make):
            y, x.grad = x, None
            for layer in model.layers:
                y = layer(y) if reentrant is None else checkpoint(layer, y, use_reentrant=reentrant)
            assert reentrant or ("Compiled" in y.grad_fn.name()) == (not results)
            y.square().sum().backward()
            results.append((y, x.grad, [parameter.grad for parameter in model.parameters()]))
    assert_close(*results)


@pytest.mark.slow
def test_ddp(graphs):
    (model, eager), x = pair(), tokens().requires_grad_()
    pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=torch.distributed.HashStore())
    try:
        with torch.enable_grad():
            wrapped = fusepass.compile_blocks(nn.parallel.DistributedDataParallel(copy.deepcopy(model)))
            wrapped.register_comm_hook(None, noop_hook)
            for module in wrapped, eager:
                module(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert (len(graphs), graphs.runs) == (1, 3)
    assert_close(*([parameter.grad for parameter in module.parameters()] for module in (wrapped, eager)))


@pytest.mark.parametrize("mode", [lambda: torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode])
@pytest.mark.slow
def test_modes_of_the_caller(graphs, mode):
    (model, eager), x = pair(), tokens()
    model(x)
    with mode():
        assert_close(model(x), eager(x), rtol=0, atol=0)
    assert_close(model(x), eager(x), rtol=0, atol=0)
    assert graphs.runs == 9


def test_threads_run_one_block_at_once_and_leave_no_setting(graphs, monkeypatch):
    (model, eager), inputs = pair(), [tokens(5), tokens(6), tokens(7)]
    before, barrier = torch._dynamo.config.get_config_copy(), threading.Barrier(3, timeout=30)
    model(inputs[0])
    monkeypatch.setattr(graphs[0], "forward", lambda *args, run=graphs[0].forward: (barrier.wait(), run(*args))[1])
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(torch.no_grad()(model), inputs)), list(map(eager, inputs)))
    assert (len(graphs), graphs.runs) == (1, 12) and torch._dynamo.config.get_config_copy() == before
    torch.compile(Broken().to(DEVICE), backend="fusepass")(inputs[0])
    assert len(graphs) == 3


@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.slow
def test_threads_may_make_the_first_call(graphs, hook):
    (model, eager), inputs = pair(), [tokens(length) for length in range(3, 15)]
    if hook:
        model.layers[0].register_forward_hook(lambda *args: None)
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(torch.no_grad()(model), inputs)), list(map(eager, inputs)))
    assert graphs.runs == 36 and "forward" not in vars(model.layers[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.fx.symbolic_trace(model),
        pytest.param(lambda model, x: torch.jit.trace(model, x, check_trace=False), marks=needs_torchscript),
        pytest.param(lambda model, x: torch.jit.script(model), marks=[pytest.mark.slow, needs_torchscript]),
        pytest.param(lambda model, x: torch.export.export(model, (x,)).module(), marks=pytest.mark.slow),
    ],
    ids=["fx", "jit", "script", "export"],
)
def test_tracers_take_the_blocks_as_they_are(graphs, trace):
    model, x = nn.Sequential(*layers()).to(DEVICE), tokens()
    expected = model(x)
    assert_close(trace(fusepass.compile_blocks(model), x)(x), expected)
    assert not graphs


def test_a_model_that_is_dropped_is_freed_at_once(graphs):
    model = pair()[0]
    model(tokens())
    gc.collect()  # what Dynamo's trace has left
    model(x := tokens())
    references = [weakref.ref(item) for item in (x, *model.modules(), *model.parameters())]
    gc.disable()
    try:
        del model, x
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_a_block_with_a_graph_break_runs_in_pieces(graphs):
    (model, eager), x = pair(Broken), tokens()
    with fusepass.record() as report:
        assert_close((model(x), model(x[:, :3].clone())), (eager(x), eager(x[:, :3])))
    assert (len(graphs), graphs.runs) == (2, 12)
    assert [site.reason.partition(":")[0] for site in report.declined] == [
        "Broken is compiled in pieces, since it has a graph break"
    ]


class Skippable(Layer):
    def forward(self, x, skip):
        return x if skip else self.up(x)


def test_a_call_that_computes_nothing_spoils_nothing(graphs):
    models, x = pair(Skippable), tokens()
    for skip in True, False:
        graphs.runs = 0
        assert_close(*(model(x, skip) for model in models))
    assert graphs.runs == 3


def test_a_block_that_inductor_fails_on_runs_eagerly(monkeypatch):
    failures = []
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda *args, **kw: failures.append(1) or 1 / 0)
    (model, eager), x = pair(), tokens()
    with pytest.warns(FallbackWarning, match="Layer keeps its own path.*ZeroDivisionError") as caught:
        assert_close((model(x), model(x)), (eager(x), eager(x)))
    assert len(failures) == sum(warning.category is FallbackWarning for warning in caught) == 1


def test_a_bad_call_raises_eagers_error_and_spoils_nothing(graphs):
    (model, eager), x = pair(), tokens()
    with fusepass.record() as report:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(x[..., :3])
        with pytest.raises(TypeError, match="unexpected keyword argument 'mask'"):
            model(x, mask=None)
        assert_close(model(x), eager(x))
    assert (len(graphs), graphs.runs) == (1, 3) and not report.declined


class Scaled(Layer):
    def forward(self, x):
        return self.up(x) * self.scale


@pytest.mark.slow
def test_layers_that_cannot_share_compile_a_bounded_number_of_graphs(graphs):
    models, x = pair(Scaled, count=5), tokens()
    for model in models:
        for layer, scale in zip(model.layers, (1.5, 2.5, 3.5, 4.5, 1.5), strict=True):
            layer.scale = scale
    with fusepass.record() as report, torch._dynamo.config.patch(recompile_limit=2):
        assert_close(*(model(x) for model in models))
        assert (len(graphs), graphs.runs) == (2, 3)
        x = tokens(batch=1)
        assert_close(*(model(x) for model in models))
        assert (len(graphs), graphs.runs) == (4, 6)
    assert len(report.declined) == 1 and "Scaled keeps its own path in some layers" in report.declined[0].reason


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 48)

    def forward(self, x):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        return ((q @ k.mT / 4).softmax(-1) @ v)[:, 0, :, :WIDTH]


@pytest.mark.slow
def test_options(graphs):
    x = tokens()
    with fusepass.record() as report:
        model, eager = pair(Attention, 2, force=True, interpret=True, mode="max-autotune-no-cudagraphs")
        assert_close(model(x), eager(x))
        pair(Attention, 2, force=True, interpret=True, disable=["attention"])[0](x)
    assert [site.pattern for site in report.fused] == ["attention"] and "disabled" in report.declined[0].reason
    assert [config.get("max_autotune") for config in graphs.configs] == [True, None]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mode": "fast"}, "mode=fast.*reduce-overhead"),
        ({"disable": ["atention"]}, "unknown pattern 'atention'"),
        ({"precision": "low"}, "precision"),
        ({"dynamic": True}, "unknown option 'dynamic'"),
        ({}, "FUSEPASS_FORCE"),
    ],
)
def test_bad_options_raise_at_once(options, words, monkeypatch):
    if not options:
        monkeypatch.setenv("FUSEPASS_FORCE", "maybe")
    with pytest.raises(ValueError, match=words):
        fusepass.compile_blocks(model := Stack(layers()), **options)
    assert not compiled_names(model)
    with pytest.raises(TypeError, match="not method"):
        fusepass.compile_blocks(model.forward)


def test_results_outlast_the_next_replay_of_a_cuda_graph(monkeypatch):
    def inductor(wrapper, module, inputs, **settings):
        pool = tokens()
        return lambda *args: [pool.copy_(*module.forward(*args))]

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", inductor)
    models, x = pair(mode="reduce-overhead"), tokens()
    assert_close(*([layer(x) for layer in model.layers] for model in models))


@pytest.mark.slow
def test_explain_and_verify(graphs):
    (model, eager), x = pair(Attention, 2, force=True), tokens()
    model(x)
    assert [site.pattern for site in fusepass.explain(model, x).fused] == ["attention"]
    assert [check.passed for check in fusepass.verify(model, x).checks] == [True]
    assert_close(model(x), eager(x))
    assert graphs.runs == 4


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_through_inductor(mode):
    models = pair(Attention, force=True, interpret=True, mode=mode)
    with fusepass.record() as report:
        for length in 5, 9, 9, 9:
            x = tokens(length)
            assert_close(*(model(x) for model in models))
    assert len(report.fused) == 1 and not report.declined


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_training_through_inductor(mode):
    models = pair(Attention, force=True, mode=mode)
    with fusepass.record() as report, torch.enable_grad():
        for length in 5, 9, 9, 9:
            x = tokens(length)
            for model in models:
                model.zero_grad()
                model(x).sum().backward()
            assert_close(*([p.grad for p in model.parameters()] for model in models), rtol=1e-4, atol=1e-4)
    assert report.fused and not report.declined


@pytest.fixture
def through_aot_autograd(monkeypatch):
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, *graph, **__: aot_eager(*graph))


class Squashed(Layer):
    def forward(self, x):
        return self.up(x).tanh()


@pytest.mark.slow
def test_a_second_derivative_raises_also_where_nothing_fuses(through_aot_autograd):
    """With frozen weights the graph saves no input that needs a gradient, and torch would leave its share out."""
    model = fusepass.compile_blocks(nn.Sequential(Squashed(), Squashed()).to(DEVICE).requires_grad_(False))
    with torch.enable_grad():
        x = tokens().requires_grad_()
        (gradient,) = torch.autograd.grad(model(x).sum() + x.square().sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(gradient.sum(), x)


@pytest.mark.slow
def test_a_retained_graph_gives_its_gradients_twice(through_aot_autograd):
    models, x = pair(), tokens()
    with torch.enable_grad():
        for model in models:
            model(x).sum().backward()
            result = model(x)
            result.sum().backward(retain_graph=True)
            result.square().sum().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in models))
