import os

import pytest
from hypothesis import HealthCheck, settings
from support import SITES
from support.fusing import compiled  # noqa: F401 (a fixture)

os.environ.setdefault("CONVOLT_FIRST_USE_CHECK", "0")  # a wrong kernel must fail its test, not be replaced
os.environ.setdefault("CONVOLT_MEASURED", "1")  # nor may PyTorch serve in its place
# Inductor then does not probe the C++ compiler. It remembers the answer, so this must hold for the whole process.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # to shard over
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave the GPU's memory to the other tests
settings.register_profile(
    "convolt", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("convolt")


@pytest.fixture(scope="session", params=list(SITES))
def site(request):
    """Each back end in turn; choose one with `-k cpu`, `-k portable`, `-k hopper` or `-k webgpu`."""
    return SITES[request.param]
