"""`auto=True`: turns streaming and tiles on where a step wouldn't fit in the `memory` target without them.

Keeping, storing and recomputing are chosen by `budget/`, after a first step that measures. That is too late
for the choices here, because the first step itself has to fit. So they rest on a prediction:

- `sample.py` runs a layer on a few of its call's tokens, and `footprint.py` scales that run's memory up.
- `needs.py` works out from this what each setting would need, and picks the one that costs the user least.
- `fitter.py` does so as the model runs, and applies the result. `correction.py` learns from its misses.
"""
