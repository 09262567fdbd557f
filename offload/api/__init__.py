"""The entry points: `to_ssd`, `attach` and `verify`."""
