"""A picture of containers notices every way to change one, though it skips dicts by Python's own stamps."""

import collections
import operator

import pytest

from offload.model.contents import Contents


class Settings:
    def __init__(self):
        self.scale, self.shift = 1.0, 0.0

    def set_scale(self, scale):
        self.scale = scale


DICT_CHANGES = {
    "set": lambda table: operator.setitem(table, "a", 2.0),
    "add": lambda table: table.setdefault("c", 2.0),
    "update": lambda table: table.update(b=2.0),
    "delete": lambda table: operator.delitem(table, "a"),
    "pop": lambda table: table.popitem(),
    "clear": lambda table: table.clear(),
    "reorder": lambda table: operator.setitem(table, "a", table.pop("a")),
}


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize("change", DICT_CHANGES)
def test_a_change_to_one_dict_among_others(kind, change):
    table = kind(a=1.0, b=0.0)
    contents = Contents([{"x": 1}, {}, [1], table, {"y": 2}, set()])
    assert contents.is_current()
    DICT_CHANGES[change](table)
    assert not contents.is_current()
    contents.restore()
    assert list(table.items()) == [("a", 1.0), ("b", 0.0)]
    assert contents.is_current()


@pytest.mark.parametrize(
    ("empty", "fill"),
    [
        (dict, lambda each: each.update({"a": 1})),
        (list, lambda each: each.append(1)),
        (set, lambda each: each.add(1)),
        (collections.deque, lambda each: each.append(1)),
    ],
)
def test_an_empty_container_that_is_filled(empty, fill):
    container = empty()
    contents = Contents([{"x": 1}, container, {"y": 2}])
    fill(container)
    assert not contents.is_current()


def test_an_attribute_that_hot_code_sets():
    """Python specializes an instruction that runs often, and then writes to the dict directly."""
    settings = Settings()
    for step in range(2000):
        contents = Contents([vars(settings)])
        assert contents.is_current()
        settings.set_scale(step + 0.5)
        assert not contents.is_current()
