import pytest

from tests.logits.small import record_whole_logits


@pytest.fixture
def made_whole(monkeypatch):
    return record_whole_logits(monkeypatch)
