import pytest


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    """A test whose ranks wait for each other fails, and does not hang."""
    monkeypatch.setenv("GRAPHC_TIMEOUT", "90")
