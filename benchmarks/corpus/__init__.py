"""The real models that the benchmarks run on. None of them is stored in the repository."""
