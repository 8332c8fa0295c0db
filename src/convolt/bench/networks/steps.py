"""One step of a network in one mode: forward and backward under autocast, or inference."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

import convolt

from ...problem.views import Shape
from .zoo import Job

LOSS_SCALE = 1024  # as a GradScaler's: the gradient of a mean over millions of voxels would vanish in float16
RECOMPILE_LIMIT = 64  # a video decoder passes the default of 8, and the rest of it would then run eagerly
PARTS = {"decode": "decoder", "encode": "encoder"}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Settings(NamedTuple):
    """What all steps of a run share. With no `dtype` each job has its own; with no `precision`, PyTorch's defaults."""

    place: str = "cuda"
    dtype: str | None = None
    precision: str | None = None
    algorithm: str | None = None
    threads: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name in ("precision", "algorithm", "threads") if (value := getattr(self, name))}

    def dtype_of(self, job: Job) -> str:
        return self.dtype or (job.dtype if self.place == "cuda" else "float32")

    def shape_of(self, job: Job) -> Shape:
        return job.on_gpu if self.place == "cuda" else job.on_cpu


class Step:
    """Call it inside `context()`. It returns the outputs, and leaves the gradients in `parameters`.

    The mode "reference" is eager PyTorch in float32, on the weights and the input that the other modes get.
    """

    def __init__(self, job: Job, mode: str, layout: str = "first", settings: Settings = Settings()) -> None:  # noqa: B008
        self.job, self.mode, self.settings = job, mode, settings
        self.training = job.use == "train"
        dtype = getattr(torch, settings.dtype_of(job))
        mixed = self.training and dtype.itemsize == 2
        self.autocast = dtype if mixed and mode != "reference" else None

        def placed(tensor: Tensor) -> Tensor:
            tensor = tensor.to(settings.place)
            if tensor.is_floating_point() and not mixed:
                tensor = tensor.to(dtype).to(torch.float32 if mode == "reference" else dtype)
            if layout == "last" and tensor.dim() in CHANNELS_LAST:
                tensor = tensor.to(memory_format=CHANNELS_LAST[tensor.dim()])  # type: ignore[call-overload]
            return tensor

        torch.manual_seed(0)
        model: Any = job.build().train(self.training)
        for tensor in *model.parameters(), *model.buffers():  # `Module.to` fails on a mix of 2-D and 3-D layers
            tensor.data = placed(tensor.data)
        self.input = placed(torch.randn(settings.shape_of(job)))
        self.parameters = list(model.parameters()) if self.training else []
        self.method = job.use if job.use in PARTS and hasattr(model, job.use) else ""
        if mode in ("fuse", "frozen"):
            frozen = {"frozen": True} if mode == "frozen" else {}
            model = convolt.torch.fuse(model, **frozen, **settings.options)
        elif mode.endswith("compile"):  # compiling an autoencoder as a whole would leave `decode` and `encode` eager
            model.get_submodule(PARTS.get(self.method, "")).compile(dynamic=False)
        self.model = model

    def context(self) -> AbstractContextManager[Any]:
        stack = ExitStack()
        if self.mode.startswith("enable"):
            stack.enter_context(convolt.torch.enable(**self.settings.options))
        if self.mode.endswith("compile"):
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT))
        return stack

    def forward(self) -> Sequence[Tensor]:
        if self.method == "decode":
            return [self.model.decode(self.input).sample]
        if self.method == "encode":
            return [self.model.encode(self.input).latent_dist.mode()]
        outputs = self.model(self.input)
        return [outputs] if isinstance(outputs, Tensor) else outputs

    def __call__(self) -> list[Tensor]:
        for parameter in self.parameters:
            parameter.grad = None
        with torch.autocast(self.settings.place, self.autocast, bool(self.autocast)):  # noqa: SIM117
            with torch.set_grad_enabled(self.training):
                outputs = self.forward()
        if self.training:
            (LOSS_SCALE * torch.stack([output.float().square().mean() for output in outputs]).sum()).backward()
        return [output.detach() for output in outputs]
