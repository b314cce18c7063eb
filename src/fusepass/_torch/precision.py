"""The dtypes that the kernels take, and how accurately fp32 products are computed."""

from typing import Any

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def check_precision(label: str, value: Any) -> str:
    """Gives a valid precision back. `label` names the argument or option in the error."""
    if value not in ("highest", "high"):
        raise ValueError(f"{label} must be 'highest' (fp32 accuracy) or 'high' (TF32 accuracy), not {value!r}")
    return value


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Autocast's dtype, if it is on for this device. torch raises for meta, which has none."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def torch_precision() -> str:
    """ "high" if torch may use TF32 for fp32 products, and otherwise "highest".

    `set_float32_matmul_precision`, `allow_tf32` and the `fp32_precision` switches all end in this setting.
    """
    return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"
