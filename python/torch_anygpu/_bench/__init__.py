"""python -m torch_anygpu bench, and the workloads that it shares with the repository's benchmarks."""
