"""A backend for `torch.compile` that shows what was compiled, and that it ran."""

import io

import pytest
import torch


class CountingBackend:
    def __init__(self):
        self.graphs = []
        self.forget_runs()

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            self._runs.write(".")
            return compiled(*args)

        return run

    @property
    def runs(self):
        return self._runs.tell()

    def forget_runs(self):
        # A second run's changes to an ordinary counter would be taken back, as a side effect.
        self._runs = io.StringIO()

    def graphs_with(self, name):
        """Counts the graphs that call a function of this name."""
        return sum(any(name in str(node.target) for node in each.graph.nodes) for each in self.graphs)


@pytest.fixture
def backend():
    torch.compiler.reset()
    yield CountingBackend()
    torch.compiler.reset()
