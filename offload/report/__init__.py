"""Tells the user what a step's memory was made of, what would lower it, and when offloading does little.

`Run` feeds two listeners here. `recorder.py` follows the first steps and builds the `Report`, which ends with
a line from `advice.py`. `alerts.py` watches all steps, and gives warnings.
"""
