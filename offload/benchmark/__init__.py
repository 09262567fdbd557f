"""The instruments behind `offload demo`, `offload bench` and the scripts in `benchmarks/`. Not public API."""
