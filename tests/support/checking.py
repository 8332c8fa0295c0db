from contextlib import contextmanager

import numpy as np

from convolt import reference, settings
from convolt.arrays import numpy as host
from convolt.plans import request
from convolt.problem import Spec
from convolt.verification import guarded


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


@contextmanager
def _blaming(program):
    try:
        yield
    except guarded.WrongResult as error:
        raise AssertionError(f"{error}: {describe(program)}") from None


def run(site, program, arrays):
    """The program's results. Nothing but they and the stated workspace may change."""
    with _blaming(program):
        return guarded.run(program, arrays, program.runner)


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
    with _blaming(program):
        guarded.compare(results, expected, tolerances)
        guarded.compare_norms(program, results, expected)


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
