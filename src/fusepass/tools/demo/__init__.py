"""`fusepass demo`, and the plain PyTorch workloads that it shares with the benchmarks and tests."""
