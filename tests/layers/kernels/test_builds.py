"""Kernels are built ahead of their first launch, and a second process finds them in Triton's cache."""

import os
import subprocess
import sys
import threading
from contextlib import nullcontext

import pytest
import torch
from helpers.support import BF16, check_training, through_inductor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fusepass._torch import compiler, fake_tensor
from fusepass.kernels.runtime import builds, launch_plan
from fusepass.ops import _library, attention


@pytest.fixture
def built(monkeypatch):
    """The kernels that are built ahead, on a machine that seems to have an H100."""
    kernels = []
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(launch_plan, "capability", lambda device: 90)
    monkeypatch.setattr(launch_plan, "processors", lambda device: 132)
    monkeypatch.setattr(launch_plan.cuda, "stream_getter", lambda device: int)
    monkeypatch.setattr(builds, "build_ahead", lambda kernel, args, options: kernels.append((kernel.__name__, args)))
    return kernels


def test_a_traced_op_starts_its_builds_once_for_each_alignment_and_keeps_no_plan(built):
    with FakeTensorMode():
        x = torch.empty(2, 4, 100, 32, dtype=BF16, device="cuda")
        attention(x, x, x)
        assert not built
        with _library.building_ahead():
            attention(x, x, x), attention(x, x, x)
    assert [name for name, _ in built] == ["fusepass_attention_fwd"] * 2 and not launch_plan._plans


@pytest.mark.parametrize(("length", "other"), [(100, 128), (128, 129), (20, 20)])
def test_a_symbolic_length_is_also_taken_at_its_other_alignment(length, other):
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=False)
    x = mode.from_tensor(torch.empty(3, length, length))[1:].transpose(0, 1)
    guards = len(mode.shape_env.guards)
    for resize, size in ((int, length), (_library._otherwise_aligned, other)):
        meta, number = fake_tensor.as_meta([x, x.shape[0] + 1], resize)
        assert meta.is_meta and meta.shape == (size, 2, size) and number == size + 1
        assert (meta.stride(), meta.storage_offset()) == ((size, size * size, 1), size * size)
    assert len(mode.shape_env.guards) == guards


@pytest.mark.slow
def test_a_kernels_key_does_not_depend_on_the_kernels_before_it():
    script = """if True:
        import sys
        from fusepass.kernels.runtime import builds
        from fusepass.kernels.trimul import in_proj, out_proj
        kernels = [in_proj.fusepass_trimul_in_fwd, out_proj.fusepass_trimul_out_fwd][:: int(sys.argv[1])]
        print(sorted(builds.prepare(kernel) or kernel.cache_key for kernel in kernels))"""
    first, second = (subprocess.check_output([sys.executable, "-c", script, step]) for step in ("1", "-1"))
    assert first == second and first.count(b"fusepass_trimul") == 2


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 1])
def test_workers_build_each_kernel_once_and_this_process_only_loads_it(workers, tmp_path):
    script = """if True:
        import contextlib, types, torch, triton
        from triton.backends.compiler import GPUTarget
        from fusepass.kernels.runtime import builds, launch_plan
        from fusepass.ops import _library, attention

        triton.runtime.driver.set_active(types.SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=int, get_current_stream=int,
            launcher_cls=lambda *_: None))
        torch.cuda.current_device, torch.cuda.device = int, lambda _: contextlib.nullcontext()
        torch.cuda.get_device_capability = lambda _: (9, 0)
        launch_plan.processors, launch_plan.cuda.stream_getter = lambda _: 132, lambda _: int
        triton.knobs.compilation.listener = lambda *, src, cache_hit, **_: print(src.name, cache_hit)
        with torch._subclasses.FakeTensorMode(), _library.building_ahead():
            for batch in (2, 3):
                attention(*[torch.empty(batch, 4, 100, 32, dtype=torch.bfloat16, device="cuda")] * 3)
        for started in builds._ahead.values():
            started.result()"""
    settings = {"TORCHINDUCTOR_COMPILE_THREADS": str(workers), "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings, text=True)
    assert output.split() == ["fusepass_attention_fwd", str(workers > 1)]


def test_a_compilation_for_a_gpu_settles_tritons_cache_before_any_build(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})
    monkeypatch.setattr(compiler, "worker_pool", lambda: None)
    monkeypatch.setattr(compiler, "_prefetch_cache_keys", lambda: None)
    compiler.prepare_for_gpu([3, torch.empty(1)])
    assert "TRITON_CACHE_DIR" not in os.environ
    with FakeTensorMode():
        compiler.prepare_for_gpu([3, torch.empty(1, device="cuda:0")])
    assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path / "triton" / "0")


@pytest.mark.gpu
def test_a_compiled_step_builds_nothing_at_its_launches(monkeypatch, tmp_path):
    import triton

    def program(q, k, v, bias):
        return (q @ k.mT * 0.37 + bias).softmax(-1) @ v

    threads = []
    monkeypatch.setitem(os.environ, "TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def listen(*, src, **_):
        if src.name.startswith("fusepass"):
            threads.append(threading.current_thread().name)

    monkeypatch.setattr(triton.knobs.compilation, "listener", listen)
    args = [torch.randn(2, 3, 88, 88, device="cuda", dtype=BF16, requires_grad=True) for _ in range(4)]
    assert check_training(program, *args, compiler=through_inductor).fused
    assert len(threads) >= 3 and all(name.startswith("fusepass build") for name in threads)
