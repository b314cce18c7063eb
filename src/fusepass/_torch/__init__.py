"""What fusepass needs of torch beyond its public interface, with a file for each of its subsystems.

Every private torch name stands here, so that a new release is checked in one place.
"""

from torch.utils import _pytree as pytree

__all__ = ["pytree"]
