"""What the Gluon kernels share: the `layouts` of tiles, the `pipeline` between warps, and prefetching into `l2`."""
