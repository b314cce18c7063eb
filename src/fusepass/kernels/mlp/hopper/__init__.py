"""The kernels in Gluon, for Hopper. They are persistent, and take the same packed parameters as the portable ones.

an mlp         `forward`, `backward` (x's gradient) and `wgrad`
projections    `forward` and `projections_backward`
a gate         `gate_forward` and `gate_backward`
a wide mlp     `wide`, which reads the parameters as they are
their parts    `tiles`, `weights`, `norm` and `shares`
host code      `config` and `launch`
"""
