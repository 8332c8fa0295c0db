"""Choices made by timing are saved, and no damage or race costs more than another timing."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
from support import random
from support.tensors import needs_gpu

import convolt
from convolt import runtime
from convolt.backends import backend
from convolt.runtime import choices

GPU = backend("cuda").described("sm_89")._replace(name="NVIDIA L40S", ordinal=0)


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(choices, "cache_folder", lambda: tmp_path)
    return tmp_path


def tuned():
    """As a new process would: the result, and the schedule's steps."""
    runtime.programs.clear()
    with convolt.options(tune=True):
        y = convolt.conv2d(random((2, 8, 9, 9)), random((8, 8, 3, 3)))
    (program,) = runtime.programs.values()
    return y, (program.schedule.algorithm, dict(program.schedule.tiles))


def test_a_later_run_repeats_the_choice_unless_it_is_damaged(monkeypatch, folder):
    ticks = count()
    monkeypatch.setattr(backend("cpu"), "seconds", lambda *_: 1000 - next(ticks))  # the last candidate wins
    (first, schedule), timings = tuned(), next(ticks)
    planned = convolt.plan(convolt.conv2d, random((2, 8, 9, 9)), random((8, 8, 3, 3))).program.schedule
    assert schedule != (planned.algorithm, dict(planned.tiles))
    again, repeated = tuned()
    assert repeated == schedule and np.array_equal(again, first) and next(ticks) == timings + 1

    (path,) = folder.glob("choices/cpu/*")
    whole = path.read_bytes()
    for damaged in b"", whole[:-1], b"\xff\0":
        path.write_bytes(damaged)
        assert tuned()[1] == schedule and path.read_bytes() == whole


def test_those_who_save_at_once_agree_and_lose_no_other_choice():
    answers = [str(i) for i in range(8)]

    def save(answer):
        choices.save(GPU, answer, answers, answer)
        return choices.save(GPU, "shared", answers, answer)

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(save, answers)) == {choices.find(GPU, "shared", answers)}
    assert [choices.find(GPU, answer, answers) for answer in answers] == answers


def test_choices_are_by_model_of_gpu():
    choices.save(GPU, "question", ["a"], "a")
    assert choices.find(GPU._replace(ordinal=1), "question", ["a"]) == "a"
    assert choices.find(GPU._replace(name="NVIDIA L4"), "question", ["a"]) is None


def test_a_cache_that_cannot_be_written_keeps_the_choice_for_the_process(folder):
    (folder / "choices").touch()
    assert [choices.save(GPU, "question", ["a", "b"], answer) for answer in "ab"] == ["a", "a"]


@needs_gpu
def test_the_gpus_clock_runs_the_call_once():
    cuda, calls = backend("cuda"), []
    assert 0 <= cuda.seconds(lambda: calls.append(0), cuda.device("cuda:0", None, None), 0) < 1 and calls == [0]
