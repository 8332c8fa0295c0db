"""`convolt run`: a program sees what it sees under `python`, and all its processes are served."""

import os
import signal
import subprocess
import sys

import pytest

from convolt.bench import tally

CONVOLT_RUN = sys.executable, "-m", "convolt", "run"
SEES = """
import atexit, pickle, sys

class Net: pass

print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path, sys.flags.optimize, sys.stdin.read())
print([name for name in ("torch", "convolt", "typer") if name in sys.modules], sys.customised)
atexit.register(lambda: print(len(pickle.dumps(Net())), sys.argv))
raise ValueError("its own")
"""
TRAINS = """
import atexit, multiprocessing, os, sys, threading
import convolt.torch, torch

def convolve(channels):
    place = "cuda" if torch.cuda.is_available() else "cpu"
    torch.nn.Conv2d(channels, 16, 3, device=place)(torch.ones(2, channels, 12, 12, device=place))

def child():
    convolve(16), convolve(16)
    os._exit(0)

if __name__ == "__main__":
    (process := multiprocessing.get_context("spawn").Process(target=child)).start()
    process.join()
    threading.Thread(target=lambda: (threading.main_thread().join(), convolve(16))).start()
    atexit.register(convolve, 8)
    print(sys.argv[1:])
    sys.exit(7)
"""


def finished(*command, cwd, **variables):
    environment = os.environ | variables
    done = subprocess.run(command, cwd=cwd, env=environment, input="typed", capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("program", [["job/sees.py"], ["-m", "job.sees"], ["job"], ["console-script"]], ids=" ".join)
def test_a_program_sees_what_it_sees_under_python(program, tmp_path):
    for folder in "job", "bin", "site":
        (tmp_path / folder).mkdir()
    for name in "job/sees.py", "job/__main__.py", "bin/console-script":
        (tmp_path / name).write_text(f"#!{sys.executable}{SEES}")
    (tmp_path / "bin/console-script").chmod(0o755)
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.customised = True")
    variables = {
        "PATH": os.pathsep.join([str(tmp_path / "bin"), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])),
    }
    python, arguments = [sys.executable, "-O"], ["--lr", "a b", "-h", "-m"]
    expected = finished(*python * (program != ["console-script"]), *program, *arguments, cwd=tmp_path, **variables)
    assert expected[0] == 1 and "[] True" in expected[1] and "its own" in expected[2]
    assert finished(*python, "-m", "convolt", "run", *program, *arguments, cwd=tmp_path, **variables) == expected


def test_every_process_and_thread_is_served_to_the_end(tmp_path):
    (tmp_path / "train.py").write_text(TRAINS)
    status, output, report = finished(*CONVOLT_RUN, "train.py", "--report", "--", "--report", cwd=tmp_path)
    assert (status, output) == (7, "['--report']\n"), report
    calls = {line.split()[1]: line.split()[7] for line in report.splitlines() if " by " in line}
    assert calls == {"2x16x12x12": "3", "2x8x12x12": "1"}, report
    assert "4 timed calls" in report and "\nTime " in report and "fuse(model)" in report.partition("To try next")[2]


def test_options_reach_a_program_that_never_names_convolt(tmp_path):
    program = "import sys, torch; print(sys.modules['convolt.torch.dropin'].in_force().precision)"
    assert finished(*CONVOLT_RUN, "--precision", "full", sys.executable, "-c", program, cwd=tmp_path)[1] == "full\n"


@pytest.mark.parametrize("report", [[], ["--report"]])
def test_a_signal_reaches_the_program(report):
    program = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); time.sleep(120)"
    with subprocess.Popen([*CONVOLT_RUN, *report, sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 9


def test_kinds_past_the_limit_are_only_counted(tmp_path):
    records = tally.Tally(str(tmp_path))
    for key in [*range(tally.MOST_KINDS + 9), 0, tally.MOST_KINDS]:
        records.count(key)
    records.describe(0, words := tally.Words("conv2d", "forward", "float32", "halo", "cuda"), 3.0, 2.0)
    assert (kinds := tally.read(tmp_path)) == [tally.Kind(words, 2, 2, 6.0, 4.0), tally.Kind(tally.OTHERS, 10)]
    assert ["autocast" in line or "tune" in line for line in tally.advice(kinds)] == [False, True, True]
