"""The backward on Hopper: `dq` or `dq_dbias`, and then `dkdv`. All three share `recompute`."""
