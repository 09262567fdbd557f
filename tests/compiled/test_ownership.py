"""Memory is reused only if nobody else holds it. Dynamo and debuggers change what Python's counts say."""

import sys

import pytest
import torch

from offload._torch.tensors import is_sole_user


def in_a_debugger(function):
    def read_variables(frame, *_):
        frame.f_locals  # noqa: B018 (The frame now keeps a copy of its variables.)
        return read_variables

    def traced(*args):
        earlier = sys.gettrace()
        sys.settrace(read_variables)
        try:
            return function(*args)
        finally:
            sys.settrace(earlier)

    return traced


def compiled(function):
    return torch.compile(lambda *args: function(*args), backend="eager")


@pytest.mark.parametrize("called", [lambda function: function, torch._dynamo.run, compiled, in_a_debugger])
def test_the_sole_user_of_a_storage_is_told_in_any_context(called):
    tensor = torch.ones(4)
    assert called(is_sole_user)(tensor)
    storage = tensor.untyped_storage()
    assert not called(is_sole_user)(tensor)
    del storage
    view = tensor[:2]
    assert not called(is_sole_user)(tensor)
    del view
    assert called(is_sole_user)(tensor)
