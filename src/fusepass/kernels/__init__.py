"""Triton kernels and their launch rules. Nothing here knows of FX or of torch.compile."""
