"""Triton kernels and their launch rules. Nothing here knows of FX or of torch.compile.

Each fusion has a folder, whose `spec.py` says what one call computes. That file imports no Triton, so patterns and ops
may use it where there is none.
"""
