"""`memory=` on a model of a CPU's heap, since a real one's gaps depend on timing."""

from unittest import mock

import torch

from offload.budget.headroom import UNLIMITED
from offload.budget.target import MemoryTarget
from offload.storage.free_memory import Usage

TARGET, SAVED, WORKSPACE = 100_000, 200_000, 10_000


def train(gaps_beside, steps=10):
    """For each step after the first, the bytes that it kept and whether it trimmed the heap."""
    scheduler, weights = mock.Mock(), mock.Mock(**{"keep.return_value": 0, "bytes_in_memory.return_value": 0})
    heap, policy = scheduler.device, scheduler.policy
    heap.allocated_bytes.return_value, heap.usage_limit.return_value = 0, UNLIMITED
    heap.reclaim_in_background.return_value = False
    heap.window, policy.movable_bytes = 0, SAVED
    target, outcomes = MemoryTarget(scheduler, TARGET, weights, torch.device("cpu")), []
    for _ in range(1 + steps):
        policy.resident_bytes, heap.usage.return_value = 0, Usage(0, 0)
        target.step_begins(Usage(0, 0))
        target.sampled(Usage(0, 0), 0)
        heap.reclaim_freed_memory.reset_mock()
        kept = policy.resident_bytes = target.allowance
        heap.usage.return_value = Usage(WORKSPACE + kept, WORKSPACE + kept)
        with_gaps = min(TARGET, WORKSPACE + kept + gaps_beside(kept))
        target.sampled(Usage(with_gaps, WORKSPACE + kept if target.measuring else with_gaps), 0)
        target.backward_began()
        outcomes.append((kept, heap.reclaim_freed_memory.called))
    return outcomes[1:]


def test_a_heap_with_no_gaps_is_filled():
    assert set(train(lambda kept: 0)) == {(0.98 * TARGET - WORKSPACE, False)}


def test_a_step_keeps_less_rather_than_trim_the_heap_for_ever():
    (most, was_trimmed), *_, (kept, is_trimmed) = train(lambda kept: kept // 8)
    assert was_trimmed
    assert not is_trimmed
    assert 0.8 * most < kept < most


def test_gaps_that_take_more_than_the_tensors_are_allowed_for_within_a_few_steps():
    kept, is_trimmed = zip(*train(lambda kept: 2 * kept)[4:], strict=True)
    assert not any(is_trimmed)
    assert min(kept) > 0


def test_room_is_given_back_where_leaving_it_is_no_cure():
    first, *between, last = train(lambda kept: TARGET)
    assert min(between) < first == last
