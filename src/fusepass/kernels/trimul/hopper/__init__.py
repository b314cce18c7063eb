"""Gluon kernels for large inputs of the usual widths. `config` says which calls they take.

    kernels      `in_proj`, `bmm` and `out_proj`; `out_proj_bwd`, `in_proj_bwd` and `unfold`
    their parts  `layouts`, `layer_norm`, `staging` (copies of tiles) and `resident` (weights in shared memory)

Their programs are persistent, one or two a multiprocessor. The forward's start while the kernel before them ends, and
so wait for it before they touch what it writes.
"""
