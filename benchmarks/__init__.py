"""Benchmarks. `docs/benchmarks.md` has the commands, method and figures."""
