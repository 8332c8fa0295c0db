"""Whatever needs an extra that is not installed names it, and the command that installs it."""

import subprocess
import sys

SCRIPT = """
import sys

class Uninstalled:
    def find_spec(name, *_):
        if name.partition(".")[0] in ("torch", "triton", "cuda", "wgpu", "jax"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Uninstalled)
import convolt

specs = convolt.Spec((1, 1, 4)), convolt.Spec((1, 1, 2))
uses = [lambda name=name: getattr(convolt, name) for name in ("torch", "jax", "webgpu")]
uses += [lambda target=target: convolt.plan(convolt.conv1d, *specs, target=target) for target in ("sm_90", "webgpu")]
for use in uses:
    try:
        use()
    except convolt.MissingExtraError as error:
        print(error)
"""


def test_a_missing_extra_is_named():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True, timeout=120)
    commands = [line.partition("run: ")[2] for line in done.stdout.splitlines()]
    assert commands == [f'pip install ".[{extra}]"' for extra in ("torch", "jax", "webgpu", "cuda", "webgpu")]
