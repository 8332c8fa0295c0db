import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import random
from support.checking import operands
from support.tensors import assert_near, needs_gpu, normal, on_each_device, widened, with_gradients

import convolt
from convolt import reference, runtime
from convolt.arrays import numpy as host
from convolt.problem import Conv
from convolt.problem.arguments import PADDING_MODES
from convolt.problem.stream_call import StreamCall
from convolt.settings import Options
from convolt.verification import guarded


def pieces(stream, x, lengths, axis=2):
    """Feed `x` in chunks of these lengths, repeated, and then flush."""
    results, start = [], 0
    for length in itertools.cycle(lengths):
        if start >= x.shape[axis]:
            return [*results, stream.flush()]
        results.append(stream(x[(slice(None),) * axis + (slice(start, start + length),)]))
        start += length


@st.composite
def layers(draw):
    rank, transposed = draw(st.sampled_from([1, 1, 1, 2, 3])), draw(st.booleans())
    taps, stride, dilation = draw(st.integers(1, 5)), draw(st.integers(1, 4)), draw(st.integers(1, 3))
    pair = st.tuples(st.integers(-4, 6), st.integers(-4, 6)).map(lambda first: [first, (1, 0), (-1, -1)][:rank])
    arguments = {"stride": stride, "dilation": dilation, "groups": 2}
    arguments["padding"] = draw(pair | st.sampled_from(["causal", "valid"] + ["same"] * (transposed or stride == 1)))
    if not transposed:
        arguments["padding_mode"] = [draw(st.sampled_from(PADDING_MODES[: 4 if i else 3])) for i in range(rank)]
    elif arguments["padding"] not in ("causal", "same"):
        arguments["output_padding"] = draw(st.integers(0, max(stride, dilation) - 1))
    shape = (*draw(st.sampled_from([(), (2,)])), 4, draw(st.integers(1, 24)), *[5] * (rank - 1))
    x = random(shape, "float64", draw(st.sampled_from(["first", "last"])))
    w, b = random((4, 2, taps, *[2] * (rank - 1)), "float64"), random((4,), "float64")
    return getattr(convolt, f"conv{'_transpose' * transposed}{rank}d"), (x, w, b), arguments, len(shape) - rank


@pytest.mark.parametrize("recorded", [False, True])
@settings(max_examples=150)
@given(layers(), st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any))
def test_chunks_equal_the_whole(recorded, layer, lengths):
    function, arrays, arguments, axis = layer
    call, _, ordered = operands(function, *arrays, **arguments)
    try:
        (expected,) = reference.evaluate(call, ordered)
    except convolt.ArgumentError:
        assume(False)
    x, w, b = (torch.from_numpy(array).requires_grad_() for array in arrays) if recorded else arrays
    results = pieces(convolt.stream(function, w, b, **arguments), x, lengths, axis)
    got = torch.cat(results, axis).detach().numpy() if recorded else np.concatenate(results, axis)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-12, strict=True)


@on_each_device
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("lengths", [[1], [1, 4]])
def test_a_causal_video_layer_under_autocast(device, last, lengths):
    x = normal(1, 32, 9, 12, 16, device=device, dtype=torch.bfloat16, last=last).float()
    w, b = (normal(*shape, device=device, dtype=torch.bfloat16).float() for shape in ((32, 32, 3, 3, 3), (32,)))
    stream, results, start = convolt.stream(convolt.conv3d, w, b, padding="causal", activation="silu"), [], 0
    with torch.autocast(device, torch.bfloat16):
        for length in itertools.islice(itertools.cycle(lengths), 4):
            chunk = x[:, :, start : start + length].clone()
            results.append(stream(chunk, residual=chunk))
            chunk.fill_(torch.nan)
            start += chunk.shape[2]
    x, w, b = map(widened, (x[:, :, :start], w, b))
    assert all(y.dtype == torch.bfloat16 and (y.stride(1) == 1) == last for y in results)
    assert_near([torch.cat(results, 2)], [F.silu(F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0)), w, b) + x)], 2**-8)


def test_only_the_seam_is_copied_and_a_steady_stream_plans_nothing(monkeypatch):
    programs, plan = [], runtime.Program.__init__
    monkeypatch.setattr(runtime.Program, "__init__", lambda *a, **k: programs.append(a[0]) or plan(*a, **k))
    stream, x = convolt.stream(convolt.conv1d, random((4, 4, 3)), padding="causal"), random((1, 4, 1000))
    stream(x), stream(x)
    copies = [part for part in programs[-1].problem.parts if not isinstance(part, Conv)]
    assert [copy.result.shape[-1] for copy in copies] == [2, 2]
    programs.clear()
    stream(x), stream.reset(), stream(x)
    assert not programs


@on_each_device
def test_gradients_flow_across_chunks(device):
    tensors = normal(2, 3, 11, device=device, grad=True), normal(3, 2, 4, device=device, grad=True)

    def streamed(x, w):
        return torch.cat(pieces(convolt.stream(convolt.conv_transpose1d, w, stride=2), x, [3, 1]), 2)

    expected = with_gradients(lambda x, w: F.conv_transpose1d(x, w, stride=2), *tensors)
    assert_near(with_gradients(streamed, *tensors), expected, 1e-12)


@on_each_device
@pytest.mark.parametrize("frozen", [False, True])
def test_a_stream_sees_the_current_weights_unless_frozen(device, frozen):
    x, w, b = (normal(*shape, device=device) for shape in [(1, 16, 60), (16, 16, 3), (16,)])
    stream, start = convolt.stream(convolt.conv1d, w, b, padding="causal", frozen=frozen), 0
    seen = (w.clone(), b.clone()) if frozen else (w, b)
    for length in 8, 8, 8, 1, 30:
        w.data.mul_(1.5), b.data.add_(1)
        expected = F.conv1d(F.pad(x, (2, 0)), *seen)[..., start : start + length]
        assert_near([stream(x[..., start : start + length])], [expected], 1e-12)
        start += length


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda stream: pickle.loads(pickle.dumps(stream))])
@pytest.mark.parametrize(("frozen", "grad"), [(False, False), (True, False), (False, True)])
def test_a_copy_of_a_used_stream_carries_on_alone(copied, frozen, grad):
    x, w = normal(2, 3, 20, grad=grad), normal(4, 3, 5)
    stream = convolt.stream(convolt.conv1d, w, padding=2, frozen=frozen)
    first = stream(x[..., :9])
    for each in copied(stream), stream:
        assert_near([torch.cat([first, *pieces(each, x[..., 9:], [4])], 2)], [F.conv1d(x, w, padding=2)], 1e-12)


def test_a_compiled_step_carries_on_from_an_eager_one():
    x, w = normal(2, 3, 30), normal(4, 3, 3)
    stream = convolt.stream(convolt.conv1d, w, padding="causal", dilation=2)
    step = torch.compile(lambda chunk: stream(chunk), fullgraph=True, backend="aot_eager")
    results = [stream(x[..., :5]), *map(step, x[..., 5:].split([6, 6, 5, 8], 2)), stream.flush()]
    assert_near([torch.cat(results, 2)], [F.conv1d(F.pad(x, (4, 0)), w, dilation=2)], 1e-12)


def test_immutable_arrays_stream_too():
    jnp = pytest.importorskip("jax.numpy")
    x, w = random((2, 4, 9)), random((4, 4, 3))
    with convolt.options(precision="full"):
        results = pieces(convolt.stream(convolt.conv1d, jnp.asarray(w), padding=1), jnp.asarray(x), [1, 4])
    np.testing.assert_allclose(np.concatenate(results, 2), convolt.conv1d(x, w, padding=1), atol=1e-5)


@pytest.mark.parametrize("function", [convolt.conv1d, convolt.conv_transpose1d])
@pytest.mark.parametrize(("held", "length"), [(4, 1), (4, 9)])
def test_a_step_runs_on_every_back_end(site, function, held, length):
    """The one place where a plan writes to an operand, and copies within one buffer."""
    x, w = random((2, 4, held + length)), random((4, 4, 5))
    stream, history = convolt.stream(function, w, padding="causal"), np.full((2, 4, 8), np.nan, "float32")
    history[..., :held] = x[..., :held]
    slide = stream._track.slide(held, held * stream._track.transposed, length)
    call = StreamCall(stream._whole(slide, x.shape)[0], 1, stream._track, slide)
    arrays = np.ascontiguousarray(x[..., held:]), w, history
    program = site.program(call, [*map(host.spec, arrays), None, None], Options())
    y, history = guarded.run(program, arrays, updated=["history"])
    np.testing.assert_allclose(y, function(x, w, padding="causal")[..., held:], atol=1e-5)
    np.testing.assert_array_equal(history[..., :held], x[..., -held:])


@needs_gpu
def test_a_cuda_graph_replays_a_step():
    x, w = normal(2, 8, 80, device="cuda"), normal(8, 8, 3, device="cuda")
    stream, chunks, graph = convolt.stream(convolt.conv1d, w, padding="causal"), x.split(16, 2), torch.cuda.CUDAGraph()
    static = chunks[0].clone()
    results = [stream(static.copy_(chunk)) for chunk in chunks[:2]]
    with torch.cuda.graph(graph):
        y = stream(static)
    for chunk in chunks[2:]:
        static.copy_(chunk)
        graph.replay()
        results.append(y.clone())
    assert_near([torch.cat(results, 2)], [F.conv1d(F.pad(x, (2, 0)), w)], 1e-12)


@pytest.mark.parametrize(
    ("function", "arguments", "named"),
    [
        (convolt.conv1d, {"padding": "same", "stride": 2}, "padding='same'"),
        (convolt.conv1d, {"padding": 1, "padding_mode": "circular"}, "circular"),
        (convolt.conv1d, {"residual": 0}, "each chunk"),
        (convolt.conv1d, {"frozen": "no"}, "frozen must be True or False"),
        (convolt.conv2d, {}, "weight"),
        (convolt.gemm, {}, "function"),
    ],
)
def test_what_cannot_stream_is_refused_by_name(function, arguments, named):
    with pytest.raises(convolt.Error, match=named):
        convolt.stream(function, random((4, 4, 3)), **arguments)


def test_a_bad_chunk_changes_nothing():
    x, w = random((2, 4, 8), "float64"), random((4, 4, 3), "float64")
    stream = convolt.stream(convolt.conv1d, w, padding=1)
    with pytest.raises(convolt.ArgumentError, match="at least one chunk"):
        stream.flush()
    results = []
    for chunk in np.split(x, [1, 4], 2):
        for bad in chunk[:, :3], chunk.astype("float32"), chunk[0, 0], torch.from_numpy(chunk), None:
            with pytest.raises(convolt.Error):
                stream(bad)
        results.append(stream(chunk))
    np.testing.assert_allclose(np.concatenate([*results, stream.flush()], 2), convolt.conv1d(x, w, padding=1), 0, 1e-12)
