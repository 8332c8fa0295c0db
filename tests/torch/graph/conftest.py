import pytest

from convolt.torch import capture


@pytest.fixture(autouse=True)
def no_hidden_failure(monkeypatch):
    """Dynamo would log an exception in the pass and run the model unfused, which gives the right values."""
    failures, original = [], capture.partition

    def partition(*args):
        try:
            original(*args)
        except Exception as error:
            failures.append(error)
            raise

    monkeypatch.setattr(capture, "partition", partition)
    yield
    if failures:
        raise failures[0]
