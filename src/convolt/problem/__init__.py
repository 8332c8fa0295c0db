"""Validated records of what to compute. Nothing here knows of arrays or devices."""

from .calls import Call, Operands, Resolved
from .convolution_call import ConvCall
from .gemm_call import GemmCall
from .records import (
    Activation,
    Axis,
    Conv,
    Epilogue,
    Gather,
    Gemm,
    Index,
    InOrder,
    Problem,
    Prologue,
    SummedCopy,
    Together,
    WithStatistics,
    WithSums,
    parts_of,
    views_of,
)
from .symbols import distinct, gcd, total
from .unfold_call import UnfoldCall
from .views import ITEMSIZE, Buffer, Spec, View, accumulator, cdiv, round_up, temporary

__all__ = [
    "ITEMSIZE",
    "Activation",
    "Axis",
    "Buffer",
    "Call",
    "Conv",
    "ConvCall",
    "Epilogue",
    "Gather",
    "Gemm",
    "GemmCall",
    "InOrder",
    "Index",
    "Operands",
    "Problem",
    "Prologue",
    "Resolved",
    "Spec",
    "SummedCopy",
    "Together",
    "UnfoldCall",
    "View",
    "WithStatistics",
    "WithSums",
    "accumulator",
    "cdiv",
    "distinct",
    "gcd",
    "parts_of",
    "round_up",
    "temporary",
    "total",
    "views_of",
]
