"""Calls `convolt.torch.enable()` in any Python process, as soon as that has imported PyTorch.

`convolt run` puts this folder on PYTHONPATH. Nothing is imported any earlier, so a program can still set variables such
as CUDA_VISIBLE_DEVICES first, and a process that has no use for PyTorch pays nothing.
"""

import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def _enable(request: str) -> None:
    import json

    if importlib.util.find_spec("convolt") is None:
        print(f"convolt run: {sys.executable} has no convolt, so it uses PyTorch's kernels", file=sys.stderr)
        return
    # By submodule: if the program's own import of convolt.torch brought us here, that package is still empty.
    from convolt.torch.dropin import enable

    options = json.loads(request)
    if folder := options.pop("report"):
        from convolt.bench.observer import start

        start(folder)
    enable(**options)


class AfterTorch:
    """Leaves the search to the other finders, and adds a step to the loader that they return."""

    def __init__(self, request: str) -> None:
        self.request, self.searching = request, False

    def find_spec(self, name: str, *where: object) -> "ModuleSpec | None":
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
        finally:
            self.searching = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_enable(module: "ModuleType") -> None:
                load(module)
                if module.__name__ == "torch" and self in sys.meta_path:  # a loader may serve many modules
                    sys.meta_path.remove(self)
                    _enable(self.request)

            spec.loader.exec_module = load_and_enable  # type: ignore[method-assign]
        return spec


def _step_aside() -> None:
    """Leave `sys.path` as it would have been, and run the sitecustomize that this one hides."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if "CONVOLT_RUN" in os.environ:
    sys.meta_path.insert(0, AfterTorch(os.environ["CONVOLT_RUN"]))
_step_aside()
