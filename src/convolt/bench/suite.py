"""Runs a list of cases. Kernels compile on the other cores meanwhile, and no row's failure ends the run."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ..backends import backend
from ..errors import ArgumentError, in_a_line
from ..planning import names_of
from ..problem import Spec
from ..runtime import Program
from ..settings import Options
from ..verification.isolation import Crashed, Failed, Isolated
from . import measuring, report
from .cases import Case, Setup
from .results import Row

PEER_SECONDS = 300
MOST_CRASHES = 2  # after these, an algorithm's remaining rows are failed without a try
RATE = {"float32": 0.5, "float64": 0.08, "float8_e4m3fn": 2, "float8_e5m2": 2}  # of tensor cores, over 16-bit


def worker_for(setup: Setup) -> Isolated:
    if setup.threads:  # BLAS reads these when the measuring process loads it
        os.environ.update({f"{name}_NUM_THREADS": str(setup.threads) for name in ("OMP", "OPENBLAS", "MKL")})
    return Isolated(measuring.probe, ["torch", "triton"] if setup.place == "cuda" else [])


def _program(case: Case, setup: Setup) -> Program:
    place = "cuda:0" if setup.place == "cuda" else "cpu"
    specs = case.read(case.specs(place))
    if case.dtype.startswith("float8"):
        specs[case.call.operands.index("alpha")] = Spec((), "float32", device=place)
    return Program(case.call, specs, Options(strict=False).updated(**setup.options))


class Suite:
    """`reused` holds rows whose peer's time is taken instead of measured. `timeout` limits each of our rows."""

    def __init__(self, setup: Setup, timeout: float, reused: Iterable[Row] = ()) -> None:
        self.setup, self.timeout = setup, timeout
        self.reused = {row.key: row for row in reused if row.peer_us}
        self.programs: dict[Case, Program | str] = {}
        self.crashes: Counter[str] = Counter()
        names = names_of(backend(setup.place).ALGORITHMS)
        if setup.algorithm not in (None, *names):
            raise ArgumentError(f"--algorithm must be one of {', '.join(names)}, got {setup.algorithm!r}")
        self.compiler: Any = None
        if setup.place == "cuda":
            from ..runtime.pool import Pool

            self.compiler = Pool()
        self.worker = worker_for(setup)

    def plan(self, cases: Sequence[Case]) -> list[Case]:
        """Plan the cases and start to compile. With an algorithm forced, only those that it serves are returned."""
        kept = []
        for case in cases:
            try:
                case = self.worker.call(measuring.settled, case, self.setup)
                self.programs[case] = program = _program(case, self.setup)
                if self.setup.algorithm not in (None, program.schedule.algorithm):
                    continue
                if self.compiler:
                    self.compiler.submit(program.schedule.steps, program.device.sm)
            except Exception as error:
                self.programs[case] = in_a_line(error)
            kept.append(case)
        return kept

    def start(self) -> None:
        self.device, self.peer = self.worker.call(measuring.describe, self.setup)

    def blank(self, case: Case) -> Row:
        subject = case.subject
        precision = self.setup.precision if case.dtype == "float32" or self.setup.precision == "fastest" else "full"
        what = subject.family, subject.name, case.direction, case.layout, case.dtype, precision, subject.shape
        return Row(*what, device=self.device, peer=self.peer)

    def _planned(self, row: Row, program: Program) -> Row:
        schedule, problem = program.schedule, program.problem
        row = row._replace(
            estimate_us=float(schedule.cost),
            algorithm=schedule.algorithm,
            category=schedule.category,
            tiles=report.tiles(schedule),
        )
        if not self.compiler:
            return row
        gpu, steps = program.device, list[Any](schedule.steps)
        kernels = Counter(step.kernel.__name__ for step in steps)
        return row._replace(
            floor_us=max(problem.flops / (gpu.flops * RATE.get(row.dtype, 1)), problem.bytes / gpu.bandwidth),
            kernels=" ".join(name + f"*{count}" * (count > 1) for name, count in kernels.items()),
        )

    def _peer(self, case: Case) -> float | None:
        """Its time, if that is not taken in turns with ours. It counts even where ours fails."""
        if not self.compiler:
            return None
        return self.worker.call(measuring.time_peer, case, self.setup, timeout=PEER_SECONDS)

    def _ours(self, case: Case, row: Row) -> Row:
        """With our time, the peer's if it lacks that, and a note if the result is wrong."""
        ours, peer_us, fault = self.worker.call(measuring.measure, case, self.setup, timeout=self.timeout)
        return row._replace(convolt_us=ours, peer_us=row.peer_us or peer_us, note=fault)

    def measure(self, case: Case) -> Row:
        row, program = self.blank(case), self.programs.get(case)
        if earlier := self.reused.get(row.key):
            peer = earlier.peer if "(reused" in earlier.peer else f"{earlier.peer} (reused from {earlier.device})"
            row = row._replace(peer_us=earlier.peer_us, peer=peer)
        else:
            try:
                row = row._replace(peer_us=self._peer(case))
            except Failed as error:
                return row._replace(note=f"the peer failed: {error}")
        if isinstance(program, str):
            return row._replace(note=program)
        if program:
            row = self._planned(row, program)
            if self.compiler and (fault := self.compiler.fault(program.schedule.steps, program.device)):
                return row._replace(note=fault)
        suspect = f"{row.algorithm} in {row.direction}"
        if row.algorithm and self.crashes[suspect] >= MOST_CRASHES:
            return row._replace(note=f"not tried: {suspect} has crashed {MOST_CRASHES} times")
        try:
            row = self._ours(case, row)
        except Failed as error:
            self.crashes[suspect] += isinstance(error, Crashed)
            return row._replace(note=str(error))
        return row._replace(status="wrong" if row.note else "ok")

    def close(self) -> None:
        self.worker.close()
        if self.compiler:
            self.compiler.close()
