"""The rewrites that every back end shares."""

from .borders import BORDERS
from .chunks import CHUNKS
from .cropping import CROPPING
from .depth_to_space import DEPTH_TO_SPACE
from .explicit import COL2IM, IM2COL
from .in_place import IN_PLACE
from .matrices import AS_GEMM
from .phases import MANY_PHASES, PHASES
from .sequences import IN_ORDER
from .together import IN_TURN
from .trivial import TRIVIAL

REWRITES = (
    TRIVIAL,
    CROPPING,
    IN_ORDER,
    PHASES,
    AS_GEMM,
    DEPTH_TO_SPACE,
    BORDERS,
    IN_TURN,
    IM2COL,
    COL2IM,
    CHUNKS,
    MANY_PHASES,
    IN_PLACE,
)
