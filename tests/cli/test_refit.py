"""`convolt refit`, on an imaginary GPU whose kernels take what the cost models say under other rates."""

import json

import pytest
from support.commands import convolt_says

from convolt import DeviceError
from convolt.backends import cuda
from convolt.backends.cuda.costs.fitting import TracedRates, evaluated
from convolt.backends.cuda.costs.hopper import HopperRates
from convolt.backends.cuda.rates import DEFAULT_RATES, Rates, rates_file, read_rates
from convolt.bench import lists, measuring, refitting
from convolt.bench.cases import Case
from convolt.runtime import pool

GPU = cuda.described("sm_90")._replace(name="Imaginary H/1")


def test_a_traced_cost_is_the_cost_under_nearby_rates():
    case, traced = Case(lists.read("layers")[1], "bfloat16", layout="last"), TracedRates(DEFAULT_RATES)
    other = {"HopperRates.clock": 1790, "PortableRates.latency": 0.61}
    cost, usual, slower = (
        refitting._planned(case, "fast", GPU._replace(rates=rates)).schedule.cost
        for rates in (traced, DEFAULT_RATES, Rates(other))
    )
    assert cost == pytest.approx(usual, 1e-12) and slower > 1.002 * usual
    assert evaluated([cost], traced.met | other) == [pytest.approx(slower, 1e-12)]


@pytest.fixture
def refit(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path))
    monkeypatch.setattr(cuda, "device", lambda *_: GPU)
    monkeypatch.setattr(pool.Pool, "submit", lambda *_: None)
    monkeypatch.setattr("convolt.bench.cases.PASSES", {"fwd": "output", "dgrad": "input"})  # the quick ones to plan
    monkeypatch.setattr(measuring, "describe", lambda setup: None)
    monkeypatch.setattr(measuring, "settled", lambda case, setup: case._replace(output_last=case.layout == "last"))

    def run(*arguments, new_choices=1e-3):
        def microseconds(program, schedules):
            rates = program.device.rates
            if not isinstance(rates, TracedRates):
                return [new_choices]
            return evaluated([schedule.cost for schedule in schedules], rates.met | {"HopperRates.clock": 1200})

        monkeypatch.setattr(refitting, "microseconds", microseconds)
        output = convolt_says("refit", "--name", "resnet.3x3.128", *arguments)
        return output, read_rates(rates_file(GPU.name, GPU.multiprocessors))

    return run


def test_a_slower_clock_is_found_kept_and_reset(refit):
    output, rates = refit()
    assert "Kept in" in output and rates[HopperRates].clock == pytest.approx(1200, 0.1)
    assert refit("--reset")[1] == DEFAULT_RATES


def test_a_dry_run_keeps_nothing(refit):
    output, rates = refit("--dry-run", "--candidates", "2")
    assert "HopperRates.clock" in output and rates == DEFAULT_RATES


def test_rates_that_choose_slower_schedules_are_not_kept(refit, monkeypatch):
    monkeypatch.setattr(refitting, "_kernels", id)  # every choice is a new one
    output, rates = refit(new_choices=1e6)
    assert "no better" in output and rates == DEFAULT_RATES


@pytest.mark.parametrize("text", ["{", "[]", json.dumps({"HopperRates.clock": 0}), '{"HopperRates.clock": NaN}'])
def test_a_damaged_file_of_rates_is_named(text, tmp_path):
    (path := tmp_path / "rates.json").write_text(text)
    with pytest.raises(DeviceError, match=r"rates\.json must be"):
        read_rates(path)
