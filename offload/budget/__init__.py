"""The `memory` option: it keeps each step under a target, and spends the spare memory on speed.

`target.py` measures a step and limits the engine, and `tuner.py` gives each layer call its level of
recomputation. Their arithmetic is in `headroom.py` and `mix.py`, which the planner calls too.
"""
