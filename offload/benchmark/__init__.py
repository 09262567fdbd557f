"""The measuring code behind `offload demo`, `offload bench` and `benchmarks/`. It is not public API.

A comparison trains one *workload* (`workloads.py`) in several ways, called *variants* (`variants.py`). Each
variant has a `Trainer` in a `Worker` process of its own, and `training.compare` has them take turns. One step
of each is a *round*. `throughput.py` measures the drives alone.
"""
