"""Normalisation and its activation in as few passes over memory as there can be: two forward and two backward."""

from .backward import NORMALISATION_GRADIENT
from .blocks import BLOCK
from .folding import FOLDING
from .forward import NORMALISATION

ALGORITHMS = (NORMALISATION, NORMALISATION_GRADIENT, FOLDING, BLOCK)
