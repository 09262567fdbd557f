"""Counts the modules that were recomputed and tiled in a step, for the report's `coverage` line."""

from collections import defaultdict

from torch import nn

_TILED = {
    "whole layer": ("whole layer", "whole layers"),
    "MLP": ("MLP", "MLPs"),
    "experts": ("set of experts", "sets of experts"),
    "norm": ("norm", "norms"),
    "cross-attention": ("cross-attention", "cross-attentions"),
}


class Coverage:
    def __init__(self) -> None:
        self._by_role: defaultdict[str, set[int]] = defaultdict(set)

    def add(self, module: nn.Module, role: str) -> None:
        self._by_role[role].add(id(module))

    def includes(self, role: str) -> bool:
        return role in self._by_role

    def __str__(self) -> str:
        """Returns text such as "recomputed 32 of 32 layers; attention stored in 8; tiled 32 MLPs"."""
        counts = {role: len(modules) for role, modules in self._by_role.items()}
        clauses = []
        if "offered" in counts:
            clauses.append(f"recomputed {counts.get('layer', 0)} of {counts['offered']} layers")
            clauses.append(f"attention stored in {counts.get('attention', 0)}")
        tiled = [
            f"{counts[role]} {names[counts[role] > 1]}" for role, names in _TILED.items() if role in counts
        ]
        tiled += ["the head"] if "head" in counts else []
        if tiled:
            clauses.append("tiled " + " and ".join(filter(None, [", ".join(tiled[:-1]), tiled[-1]])))
        return "; ".join(clauses)
