"""What the fusions' Gluon kernels share: the `layouts` of tiles, and the `pipeline` that passes them between warps."""
