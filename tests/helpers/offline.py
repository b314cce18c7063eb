"""Records the launches of a call as they would be on some chip, and compiles them for it. No GPU is needed."""

import functools
import importlib
import math
import pkgutil
import re
import tempfile
from contextlib import contextmanager
from typing import Any, NamedTuple

import pytest
import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import MockTensor, create_function_from_signature

from fusepass._torch import cuda
from fusepass.kernels import wgrad
from fusepass.kernels.runtime import builds, hopper, launch_plan
from fusepass.kernels.runtime.launcher import Descriptor, as_compiled, replaced
from fusepass.kernels.runtime.machine_code import WITHOUT_DESCRIPTORS, is_at_risk

# The most that one block can have, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
TENSOR_COLUMNS = 512  # of sm_100's tensor memory
PROCESSORS = 132


class Needs(NamedTuple):
    shared_bytes: int
    tensor_columns: int

    def fit(self, chip):
        return self.shared_bytes <= SHARED_BYTES[chip] and self.tensor_columns <= TENSOR_COLUMNS * (chip == 100)


class Launch(NamedTuple):
    """The kernel's arguments are also its attributes."""

    kernel: Any
    args: tuple
    options: dict

    @property
    def name(self):
        return self.kernel.__name__

    def __getattr__(self, parameter):
        return self.args[self.kernel.arg_names.index(parameter)]


@contextmanager
def recording(chip, gluon=False):
    """Inside, ops on CPU tensors only list their launches. Memory that nothing touches costs nothing."""
    launches = []

    def launch(self, kernel, grid, *args, **options):
        launches.append(Launch(kernel, args, launch_plan.DEFAULT_OPTIONS | options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch_plan, "capability", lambda device: chip)
        patch.setattr(launch_plan, "processors", lambda device: PROCESSORS)
        patch.setattr(hopper, "runs_on", lambda *device: gluon)
        patch.setattr(launch_plan.LaunchPlan, "launch", launch)
        patch.setattr(launch_plan.LaunchPlan, "call", lambda *args: None)
        patch.setattr(cuda, "layout_check", lambda tensors: lambda *others: False)  # no program is used twice
        yield launches


@functools.cache
def _backend(chip):
    return make_backend(GPUTarget("cuda", chip, 32))


@functools.cache
def _binder(kernel, chip):
    return create_function_from_signature(kernel.signature, kernel.params, _backend(chip))


def _bound(launch, chip):
    arguments = replaced(as_compiled(launch.args), launch_plan.Buffer, lambda buffer: MockTensor(buffer.meta.dtype))
    arguments = replaced(arguments, Descriptor, Descriptor.for_triton)
    return _binder(launch.kernel, chip)(*arguments, **launch.options)


def build_of(launch, chip):
    """Launches with the same one share a compiled kernel."""
    _, specialisation, options = _bound(launch, chip)
    return launch.name, tuple(specialisation), repr(options)


def _specialised(launch, chip):
    """The source and the options that Triton's own launch would compile."""
    options, *specialisation = launch.kernel._pack_args(_backend(chip), launch.options, *_bound(launch, chip))
    return (GluonASTSource if launch.kernel.is_gluon() else ASTSource)(launch.kernel, *specialisation), options


def compiled(launch, chip):
    """All the way to a cubin."""
    builds.prepare(launch.kernel)
    source, options = _specialised(launch, chip)
    return triton.compile(source, _backend(chip).target, vars(options))


def as_launched(launch, chip):
    """Compiled a second time where `builds.build` would do so."""
    kernel = compiled(launch, chip)
    return (
        compiled(launch._replace(options=launch.options | WITHOUT_DESCRIPTORS), chip) if is_at_risk(kernel) else kernel
    )


def needs_of(kernel):
    return Needs(kernel.metadata.shared, kernel.metadata.tmem_size or 0)


def _context(backend):
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


def _stages(backend, source, options):
    backend.add_stages(stages := {}, options, source.language)
    return stages


def _ttir(source, options, backend):
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    module = source.make_ir(backend.target, options, *helpers, context := _context(backend))
    module.context = context
    return _stages(backend, source, options)["ttir"](module, {}).str_nodebug()


def _parsed(text, backend):
    with tempfile.NamedTemporaryFile("w", suffix=".mlir") as file:
        file.write(text)
        file.flush()
        module = ir.parse_mlir_module(file.name, context := _context(backend))
    module.context = context
    return module


def _allocate(module, options, chip):
    manager = ir.pass_manager(module.context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, chip, get_ptx_version_from_options(options, chip))
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate")


def float_tile_starts(kernel, chip):
    """Where in shared memory its buffers of floating-point numbers start."""
    _allocate(module := _parsed(kernel.asm["ttgir"], _backend(chip)), kernel.metadata, chip)
    found = re.findall(r"local_alloc .*allocation.offset = (\d+).*-> !ttg.memdesc<[\dx]+b?f\d", module.str_nodebug())
    return list(map(int, found))


def barriers_under_other_memory(kernel, chip):
    """The offsets in shared memory of the barriers that Triton lets a buffer or a scratch area use too."""
    _allocate(module := _parsed(kernel.asm["ttgir"], _backend(chip)), kernel.metadata, chip)
    barriers, others = [], []
    for start, rest in re.findall(r"allocation.offset = (\d+)(.*)", module.str_nodebug()):
        buffer = re.search(r"-> !ttg.memdesc<([\dx]+)x[a-z]+(\d+)", rest)
        size = math.prod(map(int, buffer[1].split("x"))) * int(buffer[2]) // 8 if buffer else 1
        (barriers if buffer and buffer[2] == "64" else others).append(range(int(start), int(start) + size))
    return [ours.start for ours in barriers if any(ours.start in one or one.start in ours for one in others)]


def _allocated(ttir, launch, chip):
    backend, (source, options) = _backend(chip), _specialised(launch, chip)
    _allocate(module := _stages(backend, source, options)["ttgir"](_parsed(ttir, backend), {}), options, chip)
    return Needs(module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size") or 0)


def lowered(launches):
    """Each chip's needs for its launch, from Triton's stages up to the allocation of memory.

    Chips with the same launch share the front end, and those that are `alike` share the rest.
    """
    ttirs, known, needs = {}, {}, {}
    for chip, launch in launches.items():
        source, options = _specialised(launch, chip)
        identity = source.hash(), repr(launch.options)
        if identity not in ttirs:
            ttirs[identity] = _ttir(source, options, _backend(chip))
        stand_in = alike(chip, ttirs[identity])
        if (identity, stand_in) not in known:
            known[identity, stand_in] = _allocated(ttirs[identity], launch, stand_in)
        needs[chip] = known[identity, stand_in]
    return needs


@contextmanager
def also_lowering(chip):
    """Inside, each kernel that the interpreter runs is lowered too, since the compiler accepts less."""
    done, run = set(), launch_plan.launch_through_triton

    def lower_and_run(kernel, grid, device, args, options):
        launch = Launch(kernel, args, options)
        if device.type == "cpu" and (build := build_of(launch, chip)) not in done:
            assert lowered({chip: launch})[chip].fit(chip), f"{launch.name} does not fit sm_{chip}"
            done.add(build)
        return run(kernel, grid, device, args, options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch_plan, "launch_through_triton", lower_and_run)
        yield


def alike(chip, ttir):
    """The first chip for which Triton lays a kernel out as it does for this one."""
    if "tt.dot" in ttir:
        return 80 if chip < 90 else chip
    return 80 if chip < 100 else 100


def launched_kernels(pattern, gluon=False):
    """The names of a pattern's Triton functions that no other calls; with `gluon`, also those in that language."""
    package = importlib.import_module(f"fusepass.kernels.{pattern}")
    modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    values = [value for module in modules for value in vars(importlib.import_module(module.name)).values()]
    values += vars(wgrad).values() if any(value is wgrad.LayerSums for value in values) else []
    functions = {value for value in values if isinstance(value, triton.JITFunction)}

    def is_called(name):  # a partition's function is not called, but paired with its arguments
        call = re.compile(rf"\b{name}[()]|\({name},\s+[(\w]")
        return any(call.search(other.src) for other in functions if other.__name__ != name)

    return {f.__name__ for f in functions if (gluon or not f.is_gluon()) and not is_called(f.__name__)}
