"""The rewrites that every back end shares."""

from .borders import BORDERS
from .chunks import CHUNKS
from .cropping import CROPPING
from .explicit import COL2IM, IM2COL
from .in_place import IN_PLACE
from .matrices import AS_GEMM
from .phases import PHASES
from .sequences import IN_ORDER
from .together import IN_TURN
from .trivial import TRIVIAL

REWRITES = (TRIVIAL, CROPPING, IN_ORDER, PHASES, AS_GEMM, BORDERS, IN_TURN, IM2COL, COL2IM, CHUNKS, IN_PLACE)
