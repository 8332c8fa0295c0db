import numpy as np

from convolt import reference, settings
from convolt.arrays import numpy as host
from convolt.plans import request
from convolt.problem import Spec, View

GUARD = 512  # bytes on each side of every array
POISON = 0xFF  # a NaN in every floating-point type


def random(shape, dtype="float32", layout="first", seed=0):
    """Normal values. `layout` is "first", "last", "offset" (channels-last, one element off) or "gaps"."""
    rng = np.random.default_rng([seed, *shape])
    values = rng.standard_normal(shape).astype(dtype)
    if layout == "first" or (len(shape) < 3 and layout == "last"):
        return values
    if layout == "gaps":
        order, steps = rng.permutation(len(shape)), rng.integers(1, 3, len(shape))
        room = np.full([shape[i] * steps[i] + 1 for i in order], np.nan, dtype).transpose(np.argsort(order))
        array = room[tuple(slice(1, None, step) for step in steps)]
    else:
        strides = Spec(shape, channels_last=len(shape) > 2).strides
        room = np.empty(values.size + 1, dtype)[int(layout == "offset") :]
        array = np.ndarray(shape, dtype, room, 0, [s * room.itemsize for s in strides])
    array[...] = values
    return array


def _guarded(spec):
    """A poisoned block, the offset of the first element, and the array of `spec` inside the block."""
    view = View.of("", spec)
    low, high = (end * view.itemsize for end in view.reach) if view.size else (0, 0)
    start = GUARD + -(low // 16) * 16 + spec.align % 16
    block, _ = host.scratch(start + high + view.itemsize + GUARD, None)
    block[:] = POISON
    return block, start, np.ndarray(spec.shape, spec.dtype, block, start, [s * view.itemsize for s in spec.strides])


def run(site, program, arrays):
    """The program's results. Nothing but they and the stated workspace may change."""
    arrays = [array for array in arrays if array is not None]
    specs = [spec for spec in program.specs if spec] + [
        *program.results,
        Spec((program.workspace_bytes // 2,), "float16"),
    ]
    blocks, starts, inside = zip(*map(_guarded, specs))
    for place, array in zip(inside, arrays):
        place[...] = array
    before = [block.copy() for block in blocks]
    site.execute(program, blocks, starts)
    results = [place.copy() for place in inside[len(arrays) : -1]]
    for place in inside[len(arrays) :]:
        place.view(f"i{place.itemsize}")[...] = -1
    for name, block, old in zip([b.name for b in program.buffers] + ["workspace"], blocks, before):
        assert np.array_equal(block, old), f"wrote to or beside {name}: {describe(program)}"
    return results


def describe(program):
    schedule = program.schedule
    return f"{schedule.algorithm} {dict(schedule.tiles)} [{schedule.why}] for {program.call} {program.specs}"


def operands(function, *args, **arguments):
    """The call that `function` makes, its specs, and its arrays in the order of `call.operands`."""
    arrays = {}

    def described(value):
        if not isinstance(value, np.ndarray):
            return value
        spec = host.spec(value)
        arrays[id(spec)] = value
        return spec

    call, specs = request(function, *map(described, args), **{k: described(v) for k, v in arguments.items()})
    return call, specs, [arrays.get(id(spec)) for spec in specs]


def compare(program, results, expected, tolerances):
    for got, want, tolerance in zip(results, expected, tolerances, strict=True):
        assert got.shape == want.shape
        misfit = reference.misfit(got, want, tolerance)
        if misfit.size and misfit.max() > 1:
            at = np.unravel_index(misfit.argmax(), misfit.shape)
            raise AssertionError(
                f"{np.count_nonzero(misfit > 1)} of {misfit.size} elements are wrong; at {tuple(map(int, at))} "
                f"got {got[at]}, expected {want[at]}: {describe(program)}"
            )


def check_chosen(site, choose, function, *args, **arguments):
    """Check each of the schedules that `choose(program)` lists, and return them."""
    call, specs, arrays = operands(function, *args, **arguments)
    options = settings.current()
    program = site.program(call, specs, options)
    expected = reference.evaluate(call, arrays)
    tolerances = reference.tolerances(call, arrays, program.results[0].dtype, options.precision or "full")
    schedules = choose(program)
    for schedule in schedules:
        program.adopt(schedule)
        compare(program, run(site, program, arrays), expected, tolerances)
    return schedules


def check(site, function, *args, **arguments):
    """Check `function(*args, **arguments)` under the options in force. Returns the schedule that ran."""
    return check_chosen(site, lambda program: [program.schedule], function, *args, **arguments)[0]


def check_every_schedule(site, function, *args, **arguments):
    """The same for every algorithm and tile that the planner could choose. Returns the schedules."""
    return check_chosen(site, lambda program: program.candidates(exhaustive=True), function, *args, **arguments)
