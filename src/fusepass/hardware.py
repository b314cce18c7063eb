"""Where the kernels can run."""

import importlib.util

import torch


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def obstacle(device: torch.device, interpret: bool) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    if not has_triton():
        return "Triton is not installed"
    if device.type == "cpu":
        advice = "move the model to a GPU, or set fusepass.interpret to try the kernels in Triton's interpreter"
        return None if interpret else f"the tensors are on the CPU: {advice}"
    if device.type != "cuda" or torch.version.hip is not None:
        return f"the kernels need an NVIDIA GPU, and the tensors are on {'ROCm' if device.type == 'cuda' else device}"
    major, minor = torch.cuda.get_device_capability(device)
    return None if major >= 8 else f"the kernels need compute capability 8.0, and this GPU has {major}.{minor}"


def lacks_gluon(device: torch.device) -> bool:
    """Whether this is a GPU on which the Gluon kernels cannot run."""
    is_gpu = device.type == "cuda" and has_triton()
    return is_gpu and (torch.cuda.get_device_capability(device) != (9, 0) or bool(hopper_obstacle(device)))


def hopper_obstacle(device: torch.device) -> str | None:
    """Why a Hopper GPU gets only the portable kernels. None if it gets its own, and for any other device."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return None
    from fusepass.kernels.runtime import hopper

    return None if hopper.is_tested_release() else hopper.untested_release_note()
