"""Networks as their own packages build them, with random weights, at the sizes that people run on an H100."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ...problem.views import Shape


class Job(NamedTuple):
    """A network and how it is used.

    `use` is "train", "infer", "decode" or "encode"; an autoencoder is called by the method of that name. `dtype` is
    autocast's when training, and else the weights'. `gib` is about what a step needs of a GPU's memory; it decides
    only how many are prepared at once.
    """

    name: str
    package: str
    build: Callable[[], nn.Module]
    use: str
    dtype: str
    on_gpu: Shape
    on_cpu: Shape
    gib: float = 1


def _nnunet(architecture: str, **stages: Any) -> nn.Module:
    from dynamic_network_architectures.architectures import unet

    return getattr(unet, architecture)(
        input_channels=1, n_stages=6, features_per_stage=(32, 64, 128, 256, 320, 320), conv_op=nn.Conv3d,
        kernel_sizes=3, strides=(1, 2, 2, 2, 2, 2), num_classes=4, conv_bias=True, norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"eps": 1e-5, "affine": True}, nonlin=nn.LeakyReLU, nonlin_kwargs={"inplace": True},
        deep_supervision=True, **stages,
    )  # fmt: skip


def _monai(name: str, **config: Any) -> nn.Module:
    from monai.networks import nets

    return getattr(nets, name)(spatial_dims=3, **config)


def _torchvision(name: str) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name)


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def _diffusers(name: str, **config: Any) -> nn.Module:
    import diffusers

    return getattr(diffusers, name)(**config)


def dac() -> nn.Module:
    import transformers

    return transformers.DacModel(transformers.DacConfig()).decoder


def hifigan() -> nn.Module:
    import transformers

    return transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig())


nnunet_plain = partial(_nnunet, "PlainConvUNet", n_conv_per_stage=2, n_conv_per_stage_decoder=2)
nnunet_residual = partial(
    _nnunet, "ResidualEncoderUNet", n_blocks_per_stage=(1, 3, 4, 6, 6, 6), n_conv_per_stage_decoder=1
)
segresnet = partial(_monai, "SegResNet", init_filters=16, in_channels=4, out_channels=3)
dynunet = partial(
    _monai, "DynUNet", in_channels=4, out_channels=3, kernel_size=[3] * 6, strides=[1] + [2] * 5,
    upsample_kernel_size=[2] * 5,
)  # fmt: skip
basicunet = partial(_monai, "BasicUNet")
resnet50, regnet, densenet = (partial(_torchvision, name) for name in ("resnet50", "regnet_y_3_2gf", "densenet121"))
convnext, efficientnet = (partial(_timm, name) for name in ("convnext_tiny", "efficientnet_b0"))
sdxl = partial(
    _diffusers, "AutoencoderKL", down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4,
    block_out_channels=(128, 256, 512, 512), layers_per_block=2, latent_channels=4, sample_size=1024,
)  # fmt: skip
flux = partial(sdxl, latent_channels=16, use_quant_conv=False, use_post_quant_conv=False)
hunyuan = partial(_diffusers, "AutoencoderKLHunyuanVideo")
wan21 = partial(_diffusers, "AutoencoderKLWan")
wan22 = partial(
    wan21, base_dim=160, decoder_base_dim=256, z_dim=48, is_residual=True, in_channels=12, out_channels=12,
    patch_size=2, scale_factor_spatial=16, latents_mean=[0.0] * 48, latents_std=[1.0] * 48,
)  # fmt: skip

NNUNET = "dynamic_network_architectures"
PATCHES, PATCH = (2, 1, 128, 128, 128), (1, 1, 32, 64, 64)
IMAGES, FEW_IMAGES, IMAGE = (128, 3, 224, 224), (4, 3, 224, 224), (1, 3, 224, 224)

MAIN = [
    Job("nnunet.plain", NNUNET, nnunet_plain, "train", "float16", PATCHES, PATCH, 5),
    Job("nnunet.residual", NNUNET, nnunet_residual, "train", "float16", PATCHES, PATCH, 6),
    Job("segresnet", "monai", segresnet, "train", "float16", (1, 4, 160, 192, 128), (1, 4, 32, 48, 32), 5),
    Job("resnet50", "torchvision", resnet50, "train", "bfloat16", IMAGES, FEW_IMAGES, 6),
    Job("convnext", "timm", convnext, "train", "bfloat16", (64, 3, 224, 224), FEW_IMAGES, 4),
    Job("flux.vae", "diffusers", flux, "decode", "bfloat16", (1, 16, 128, 128), (1, 16, 16, 16), 3),
    Job("wan21.vae", "diffusers", wan21, "decode", "bfloat16", (1, 16, 5, 60, 104), (1, 16, 3, 6, 8), 6),
    Job("wan22.vae", "diffusers", wan22, "decode", "bfloat16", (1, 48, 5, 30, 52), (1, 48, 3, 3, 4), 7),
    Job("dac", "transformers", dac, "decode", "float16", (1, 1024, 2584), (1, 1024, 43), 2),
    Job("resnet50.batch1", "torchvision", resnet50, "infer", "float16", IMAGE, IMAGE, 0.5),
]
# Kept apart from those that the kernels and the graph pass are tuned on.
UNSEEN = [
    Job("dynunet", "monai", dynunet, "train", "float16", (2, 4, 128, 128, 128), (1, 4, 32, 64, 64), 5),
    Job("basicunet", "monai", basicunet, "train", "float16", PATCHES, PATCH, 6),
    Job("regnet", "torchvision", regnet, "train", "bfloat16", IMAGES, FEW_IMAGES, 7),
    Job("densenet", "torchvision", densenet, "train", "bfloat16", (64, 3, 224, 224), FEW_IMAGES, 5),
    Job("efficientnet", "timm", efficientnet, "train", "bfloat16", IMAGES, FEW_IMAGES, 6),
    Job("sdxl.vae", "diffusers", sdxl, "decode", "bfloat16", (1, 4, 128, 128), (1, 4, 16, 16), 3),
    Job("hunyuan.vae", "diffusers", hunyuan, "decode", "float16", (1, 16, 3, 60, 104), (1, 16, 2, 6, 8), 10),
    Job("hifigan", "transformers", hifigan, "decode", "bfloat16", (8, 800, 80), (1, 100, 80), 1),
    Job("wan21.float32", "diffusers", wan21, "decode", "float32", (1, 16, 5, 60, 104), (1, 16, 3, 6, 8), 12),
    Job("wan21.encoder", "diffusers", wan21, "encode", "float32", (1, 3, 17, 480, 832), (1, 3, 9, 48, 64), 8),
    Job("wan22.long", "diffusers", wan22, "decode", "bfloat16", (1, 48, 31, 30, 52), (1, 48, 4, 3, 4), 8),  # 121 frames
]
JOBS = {job.name: job for job in MAIN + UNSEEN}
