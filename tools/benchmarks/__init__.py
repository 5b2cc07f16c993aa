"""The benchmarks. `command` lists the cases, `harness` measures, and `peers` has the others."""
