"""Picks, among all that the planner could choose, a Hopper schedule that uses given mechanisms."""

import numpy as np
import pytest

from convolt import options
from convolt.backends.cuda.common.statistics import statistics_of
from convolt.problem import Spec, View
from convolt.verification import guarded
from convolt.verification.buffers import Filled

from .checking import check_chosen
from .sites import GPU, SITES

MULTIPROCESSORS = 4  # on a real GPU too, so that blocks take several tiles even of a small problem
on_a_gpu = pytest.mark.skipif(not GPU, reason="too many kernels to compile and emulate")


def launches(schedule):
    return [step for step in schedule.steps if step.kernel.__name__ in ("pipeline", "halo")]


def spread(program, count=12):
    """Up to this many Hopper schedules, spread evenly from the cheapest to the dearest."""
    found = [schedule for schedule in program.candidates(exhaustive=True) if launches(schedule)]
    assert len(found) > 1
    return found[:: -(-len(found) // count)]


def _phases(output, why):
    if output is None or output.pitch is None or "phases" not in why:
        return None
    return "interleaved" if output.interleaved.value else "side by side" if "side by side" in why else "apart"


def mechanisms(schedule):
    """The schedule's tiles, and what its first Hopper kernel does."""
    arguments, why = launches(schedule)[0].arguments, schedule.why
    config, params = arguments["C"], arguments.get("params") or arguments["window"]
    store, patch = config.store, getattr(getattr(params, "patch", None), "value", None)
    found = {
        "kernel": type(params).__module__.rpartition(".")[2].removesuffix("_kernel"),
        "store": ("tma" if store.tma else "staged" if store.staged else "direct") + " m-major" * store.m_major,
        "vector": store.vector,
        "m_tiles": config.m_tiles,
        "transposed": "a" * config.a.transposed + "b" * config.b.transposed,
        "phases": _phases(getattr(params, "output", None), why),
        "split": schedule.tiles.get("splits", 1) > 1,
        "runs": getattr(arguments.get("scheduler"), "run", None) is not None,
        "tail": "rows are split along k" in why,
        "shares": getattr(params, "shared_step", None) is not None,
        "skips": getattr(params, "padding", None) is not None,
        "merged": patch.merged > 1 if hasattr(patch, "merged") else "block-diagonal" in why,
        "repaired": any(step.kernel.__name__ == "recompute" for step in schedule.steps),
        "copies": any(buffer.name.endswith((" aligned", " last")) for step in schedule.steps for buffer in step.writes),
    }
    if found["kernel"] == "stem":
        found |= {"in_words": config.a.in_words}
    if found["kernel"] == "rs_wgrad":
        found |= {"x_last": config.a.channels_last, "taps": config.a.taps, "stacked": patch.stacked}
    names = "pieces", "promotes", "height", "transposes"
    return found | {name: getattr(config, name, None) for name in names} | schedule.tiles


def run_with_pieces(program, arrays):
    """The results of a program that takes statistics or sums, and the pieces that it leaves in its workspace."""
    workspace = Filled(program, View.of("workspace", Spec((program.workspace_bytes // 4,))))
    results, view = guarded.run(program, arrays, program.runner, workspace=workspace), statistics_of(program.schedule)
    start = program.schedule.layout.offsets[view.buffer]
    return results, np.ndarray(view.shape, "float32", workspace.read(), start).astype("float64")


def check_using(algorithm, wanted, function, *args, **arguments):
    """Check the cheapest schedule of `algorithm` whose `mechanisms` include those `wanted`; there must be one."""

    def choose(program):
        program.device = program.device._replace(multiprocessors=MULTIPROCESSORS)
        offered = [(s, mechanisms(s)) for s in program.candidates(exhaustive=True) if launches(s)]
        found = [s for s, used in offered if wanted.items() <= used.items()]
        assert found, (
            f"wanted {wanted}, offered { ({tuple(used.get(name) for name in wanted) for _, used in offered}) }"
        )
        return found[:1]

    with options(algorithm=algorithm):
        return check_chosen(SITES["hopper"], choose, function, *args, **arguments)[0]
