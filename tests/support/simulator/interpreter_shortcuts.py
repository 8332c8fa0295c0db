"""Index arithmetic straight in NumPy: the interpreter spends most of a kernel's time working out its types."""

from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

INTEGER = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "mod": np.fmod,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "lt": np.less,
    "ge": np.greater_equal,
    "eq": np.equal,
}


@cache
def _attributes(boolean, shape):
    dtype = tl.int1 if boolean else tl.int32
    return vars(tl.tensor(None, tl.block_type(dtype, list(shape)) if shape else dtype))


def _shortcut(operation, general):
    def method(self, other, **named):
        if self.dtype.name == "int32":
            if type(other) is int and abs(other) < 2**31:
                return result(self.handle.data, np.int32(other), len(self.shape))
            if type(other) is tl.tensor and other.dtype.name == "int32":
                return result(self.handle.data, other.handle.data, len(self.shape) or len(other.shape))
        return general(self, other, **named)

    def result(a, b, block):
        data, tensor = operation(a, b), object.__new__(tl.tensor)
        vars(tensor).update(_attributes(data.dtype == bool, data.shape if block else ()))
        tensor.handle = interpreter.TensorHandle(data, tensor.dtype)
        return tensor

    return method


def install():
    """After the interpreter's own patches."""
    for name, operation in INTEGER.items():
        setattr(tl.tensor, f"__{name}__", _shortcut(operation, getattr(tl.tensor, f"__{name}__")))
    general, by_name = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda t: (
        by_name[t.name] if t.name in by_name else by_name.setdefault(t.name, general(t))
    )
