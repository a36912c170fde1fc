import pytest

from nuvec.serving import batches, leader, member, requests, watch, worker
from tests.conformance.conftest import nothing_leaks
from tests.support.programs import engine, nursery, start

__all__ = ["engine", "nothing_leaks", "nursery", "start"]


@pytest.fixture
def impatient(monkeypatch):
    """Services in this process look, and give up, sooner."""
    monkeypatch.setattr(watch, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(watch, "STUCK_SECONDS", 0.08)
    for module in (batches, requests):
        monkeypatch.setattr(module, "CAUSE_SECONDS", 0.3)
    for module in (leader, member, worker):
        monkeypatch.setattr(module, "GRACE_SECONDS", 0.1)
