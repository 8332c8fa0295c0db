"""Small networks for the benchmark's workers, which import them by name."""

import time
from types import SimpleNamespace

from torch import nn


def tiny(fault=None):
    if fault == "raise":
        raise ValueError("no such network")
    if fault == "hang":
        time.sleep(600)
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1))
    if fault == "nan":
        nn.init.constant_(model[-1].bias, float("nan"))
    return model


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = Decoder()

    def decode(self, latent):
        return SimpleNamespace(sample=self.decoder(latent))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = tiny()

    def forward(self, latent):
        return self.layers(latent)
