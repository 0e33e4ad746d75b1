"""The benchmark harness, and the cases that `mev-wan bench` runs. The suite in `benchmarks/` uses both."""
