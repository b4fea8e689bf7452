import gc

import pytest


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """The search for a batch size collects garbage before each trial, which would take most of its time."""
    monkeypatch.setattr(gc, "collect", lambda *generation: 0)
