"""A kept route spares a later process the search, and changes no schedule."""

import pytest

from convolt import Spec
from convolt.backends import backend
from convolt.planning import Planner
from convolt.problem import ConvCall
from convolt.runtime import routes

CUDA = backend("cuda")
PLANNER = Planner(CUDA.described("sm_90")._replace(ordinal=0), CUDA.ALGORITHMS, 2**30)


def layer(channels):
    x, w = (Spec(shape, "float16", channels_last=True) for shape in ((8, channels, 56, 56), (64, channels, 3, 3)))
    return ConvCall.parse("conv2d", 2, False, padding=1).resolve((x, w, None, None, None)).problem


@pytest.fixture
def searches(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path))
    found, search = [], Planner._search

    def noting(planner, problem):
        found.extend([problem] * (planner.guide is None))
        return search(planner, problem)

    monkeypatch.setattr(Planner, "_search", noting)
    return found


def test_a_second_search_only_follows_the_route(searches):
    first = routes.search(PLANNER, layer(128))
    searches.clear()
    second = routes.search(PLANNER, layer(128))
    assert not searches and (repr(first.steps), first.route) == (repr(second.steps), second.route)


@pytest.mark.parametrize(
    "damage", [lambda text: text[:50], lambda text: b"7", lambda text: text.replace(b"Conv", b"X")]
)
def test_a_damaged_route_changes_nothing(searches, tmp_path, damage):
    first = routes.search(PLANNER, layer(128))
    (file,) = (tmp_path / "routes").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert repr(routes.search(PLANNER, layer(128)).steps) == repr(first.steps)


def test_a_route_serves_only_its_own_problem_and_source(searches, tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "FILES", 1)
    for channels, source in (128, "old"), (16, "old"), (16, "new"):
        monkeypatch.setattr(routes, "_source", lambda source=source: source)
        searches.clear()
        routes.search(PLANNER, layer(channels))
        assert searches
    assert len([*(tmp_path / "routes").iterdir()]) == 1
