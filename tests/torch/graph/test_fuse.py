"""`fuse` and its companions, and the model as an object: copied, stored, traced and called in every way."""

import copy
import gc
import inspect
import io
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.fusing import DEVICE, Net, assert_fuses_alike, assert_same, assert_step, block, pair, randomised
from torch import nn

import convolt
from convolt.torch import explain, fuse, fused, unfuse
from convolt.torch.graph import region

SHAPE = 2, 4, 5, 6
GROUPS = [("first", "norm"), ("last",)]


def image(*shape):
    return torch.randn(shape or SHAPE, device=DEVICE)


def assert_near(got, exact, tolerance=2e-5):
    assert_same({"result": got}, {"result": exact}, tolerance)


@pytest.fixture(autouse=True)
def full_precision():
    with convolt.options(precision="full"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Unit(nn.Sequential):
    """As torchvision and MONAI have them: a subclass with its own arguments."""

    def __init__(self, conv, *rest):
        super().__init__(conv, nn.Sequential(*rest))


class Shared(nn.Module):
    """As nnU-Net has them: layers that are attributes and also in a sequence."""

    def __init__(self, *layers):
        super().__init__()
        self.conv, self.norm, self.nonlin = layers
        self.all_modules = nn.Sequential(*layers)

    def forward(self, x):
        return self.all_modules(x)


def network():
    return nn.Sequential(
        nn.Conv2d(4, 8, 3, padding="same", padding_mode="reflect", bias=False),
        nn.BatchNorm2d(8),
        nn.SiLU(inplace=True),
        Unit(nn.Conv2d(8, 8, 3, 2, 1, bias=False), nn.InstanceNorm2d(8), nn.Dropout(0.0), nn.LeakyReLU(0.2)),
        Shared(nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 4, 1)), nn.GroupNorm(2, 4), nn.GELU()),
        nn.ConvTranspose2d(4, 6, 2, 2, groups=2, bias=False),
        nn.BatchNorm2d(6),
        nn.PReLU(),
    )


def test_it_lists_what_it_has_run_and_keeps_the_models_state():
    model, before = network().to(DEVICE), network()
    assert fuse(fuse(model)) is model and fused(model) == []
    model(image())
    shared = "4.conv", "4.norm", "4.nonlin"
    assert fused(model) == [("0", "1", "2"), ("3.0", "3.1.0", "3.1.2"), shared, ("5", "6", "7")]
    assert list(model.state_dict()) == list(before.state_dict()) and vars(model).keys() == vars(before).keys()
    assert repr(model) == repr(before) and isinstance(model[3], Unit)
    assert inspect.signature(model[4].forward) == inspect.signature(before[4].forward)
    assert unfuse(model) is model and fused(model) == []
    assert [type(m).__mro__[1:] for m in model.modules()] == [type(m).__mro__[1:] for m in before.modules()]
    assert set(explain(model).left_out.values()) == {"the model is not fused"}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_training_and_evaluation_as_the_device_runs_them(layout):
    model, exact = pair(network().to(memory_format=layout))
    plain = copy.deepcopy(model)
    fuse(model)
    for training in True, True, False:
        assert_step(model.train(training), model, exact.train(training), tolerance=1e-4)
    x = image().to(memory_format=layout)
    assert model(x).stride() == plain(x).stride() and fused(model)


def test_bad_arguments():
    for function in fuse, unfuse, fused, explain:
        with pytest.raises(convolt.ArgumentTypeError, match="Module"):
            function(block().state_dict())
    model = block()
    for options in {"frozen": "no"}, {"precision": "most"}, {"algorithm": "none such"}, {"speed": 1}:
        with pytest.raises((convolt.ArgumentError, convolt.ArgumentTypeError), match=next(iter(options))):
            fuse(model, **options)
    assert type(model) is Net


def test_explain_gives_each_group_and_each_reason():
    layers = {"norm": nn.InstanceNorm2d(8, track_running_stats=True), "spare": nn.Conv2d(1, 1, 1)}
    model = fuse(block(lambda net, x: net.last(net.norm(net.first(x).relu())), **layers).to(DEVICE))
    model(image())
    assert str(explain(model)).splitlines() == [
        "2 fused groups",
        "  first: conv2d, relu",
        "  last: conv2d",
        "2 left out",
        "  norm: it tracks running statistics",
        "  spare: no captured call has reached it",
    ]


def test_one_warning_when_nothing_was_fused():
    model = fuse(nn.Sequential(nn.Linear(3, 3), nn.ReLU()))
    with pytest.warns(UserWarning, match="nothing in Sequential was fused") as caught:
        for size in 2, 3:
            model(torch.ones(size, 3))
    assert len(caught) == 1


def test_no_warning_for_a_part_with_nothing_to_fuse_or_a_call_that_skips_the_layers():
    model = fuse(block().to(DEVICE))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "convolt")
        model(image())
        model.function = lambda net, x: x + 1
        model(image())


def test_the_options_of_fuse_come_before_those_of_enable_and_of_a_block(compiled):
    def limit(model):
        with torch.no_grad():
            model(image())
        return compiled[-1]._tasks.options.workspace_limit

    model = fuse(nn.Sequential(nn.Conv2d(4, 2, 1)).to(DEVICE))
    with convolt.options(workspace_limit=1 << 21):
        assert limit(model) == 1 << 21
        with convolt.torch.enable(workspace_limit=1 << 22):
            assert limit(model) == 1 << 22
            assert limit(copy.deepcopy(fuse(model, workspace_limit=1 << 23))) == 1 << 23


def test_copies_and_pickles_stay_fused_and_independent():
    model = fuse(Unit(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU()), frozen=True)
    model(torch.randn(2, 2, 3))
    torch.save(model, file := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        twin(torch.randn(2, 2, 3))
        assert isinstance(twin, Unit) and fused(twin) == [("0", "1.0", "1.1")] and twin._convolt[1].frozen
        assert (twin[1][0].num_batches_tracked, model[1][0].num_batches_tracked) == (2, 1)


def test_a_model_is_freed_with_its_packed_weights(compiled):
    model = fuse(block(last=nn.Conv2d(8, 8, 3, padding=1)).eval().to(DEVICE), frozen=True)
    with torch.no_grad(), torch.autocast(DEVICE, torch.float16):
        model(image())
    packed = [copy for copies in model._convolt[1].frozen._shared.values() for copy in copies.values()]
    alive = [weakref.ref(thing) for thing in (model, model.last.weight, *packed)]
    assert packed
    del model, packed
    gc.collect(), gc.collect()  # the model first, and then its class
    assert [reference() for reference in alive] == [None] * len(alive)


def onnx_run(model, x, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    if dynamo:
        data = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto.SerializeToString()
    else:
        torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
        data = file.getvalue()
    session = runtime.InferenceSession(data)
    return lambda x: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.cpu().numpy()})[0]).to(x)


TRACERS = {
    "jit": torch.jit.trace,
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "onnx": lambda model, x: onnx_run(model, x, True),
    "onnx by tracing": lambda model, x: onnx_run(model, x, False),
    "another back end": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_see_the_model_as_it_was(tracer):
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    model, exact = pair(nn.Sequential(Shared(*layers), Unit(nn.Conv2d(8, 2, 1), nn.Tanh())).eval())
    fuse(model)(image())
    x = image()
    assert_near(TRACERS[tracer](model, image())(x), exact(x.double()))
    assert fused(model)


class MetaTensor(torch.Tensor):
    """As MONAI's, which hands its attributes on to results."""

    __module__ = "monai.data.meta_tensor"

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        for y in result if isinstance(result, tuple) else [result]:
            if isinstance(y, cls):
                y.meta = next(x.meta for x in args if isinstance(x, cls))
        return result


@pytest.mark.parametrize("source", ["stand-in", "monai"])
def test_a_meta_tensor_goes_in_and_comes_out(compiled, source):
    kind = MetaTensor if source == "stand-in" else pytest.importorskip("monai.data").MetaTensor
    model, exact = pair(block(lambda net, x: {"maps": [net.norm(net.first(x)), x.mean()]}))

    def run(x):
        x = x.as_subclass(kind) if source == "stand-in" else kind(x)
        x.meta = {"patient": "7"}
        results = model(x)["maps"]
        assert [(type(y), y.meta["patient"]) for y in results] == [(kind, "7")] * 2
        return [y.as_subclass(torch.Tensor) for y in results]

    assert_step(run, fuse(model), exact)
    assert len(compiled) == 1


@pytest.mark.filterwarnings("ignore:convolt. nothing")
def test_a_subclass_with_its_own_operators_meets_them_all(compiled):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result * 2 if func is F.conv2d else result

    model, exact = pair(block())
    x = image().as_subclass(Doubling)
    assert_near(fuse(model)(x), exact(x.double()))
    assert "Doubling" in explain(model).left_out["first"]


def test_graph_breaks(compiled, capsys):
    def network(net, x):
        y = net.norm(net.first(x))
        print("half way")
        return net.last(y if y.sum() > -1e9 else -y).relu()

    model = assert_fuses_alike(block(network), SHAPE)
    assert len(compiled) == 2 and not explain(model).left_out and capsys.readouterr().out == "half way\n" * 3


def test_a_break_in_a_loop_leaves_the_other_blocks_fused(compiled):
    norms = nn.BatchNorm2d(4), nn.BatchNorm2d(4, momentum=None), nn.GroupNorm(2, 4)
    model, exact = pair(nn.Sequential(*(Shared(nn.Conv2d(4, 4, 1, bias=False), norm, nn.Tanh()) for norm in norms)))
    fuse(model)
    for _ in range(10):
        assert_step(model, model, exact, (2, 4, 2, 3), backward=False, tolerance=1e-4)
    assert [names[0] for names in fused(model)] == ["0.conv", "2.conv"] and model._convolt[1].captures < 6


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Unit(nn.Conv2d(4, 2, 2, 2), nn.SiLU()), Unit(nn.Conv2d(2, 4, 1), nn.Tanh())
        self.before = nn.Conv2d(2, 2, 1)

    def encode(self, x):
        return self.encoder(x)

    def decode(self, z, *, scale=1):
        return self.decoder(self.before(z) * scale)


def test_other_methods_than_forward(compiled):
    model, exact = pair(Autoencoder())
    fuse(model)
    run, exact_run = (lambda x, m=m: m.decode(m.encode(x), scale=3) for m in (model, exact))
    assert_step(run, model, exact, exact_run=exact_run)
    assert len(compiled) == 2 and not explain(model).left_out


def test_fifty_sizes_take_three_captures():
    layers = nn.Conv2d(4, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Upsample(scale_factor=2), nn.Conv2d(8, 2, 3)
    model, exact = pair(nn.Sequential(*layers))
    fusion = fuse(model)._convolt[1]
    for i in range(50):
        assert_step(model, model, exact, (2 + i // 20, 4, 6 + i, 6 + i * 3 % 17), backward=False)
    assert fusion.captures <= 3 and fusion.runs == 50


def test_threads_share_a_model_and_leave_dynamos_settings_alone():
    model, exact = pair(block().eval())
    start, inputs = threading.Barrier(3), [image(2, 4, 5 + i % 2, 6) for i in range(3)]

    def run(x):
        start.wait()
        with torch.no_grad():
            return [model(x) for _ in range(5)]

    fuse(model, precision="full")
    with ThreadPoolExecutor(3) as pool:
        for x, results in zip(inputs, pool.map(run, inputs)):
            assert_near(torch.stack(results), exact(x.double()).expand(5, -1, -1, -1, -1))
    assert model._convolt[1].runs == 15 and not torch._dynamo.config.suppress_errors


def test_errors_keep_their_types_and_a_good_call_afterwards_is_fused(compiled, caplog):
    model, exact = pair(block())
    fuse(model)
    with pytest.raises(RuntimeError, match="to have 4 channels") as caught:
        model(image(2, 3, 5, 6))
    assert type(caught.value) is RuntimeError
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        model(image(1, 4, 1, 1))
    with pytest.raises(TypeError):
        fuse(nn.Sequential(nn.Conv2d(4, 4, 1), None).to(DEVICE))(image())
    compiled.clear()
    with pytest.raises(ValueError):
        exact(image(1, 4, 1, 1).double())
    assert_step(model, model, exact)
    assert len(compiled) == 1 and fused(model) == GROUPS


@pytest.mark.filterwarnings("ignore:convolt. nothing")
def test_unusual_models_and_inputs(compiled):
    plain = randomised(nn.Sequential(nn.Conv1d(2, 4, 3), nn.InstanceNorm1d(4), nn.ReLU()))
    model, x = fuse(copy.deepcopy(plain)), image(3, 9, 2).transpose(1, 2)
    for given in x, x[0], x[:, :, ::2], x[:1].expand(2, 2, 9):
        assert model(given).stride() == plain(given).stride()
        assert_near(model(given), plain(given))
    empty = fuse(nn.Sequential(nn.ConvTranspose1d(2, 2, 1), nn.BatchNorm1d(2).eval()).to(DEVICE))
    assert empty(image(0, 2, 3)).shape == (0, 2, 3)
    lazy = fuse(nn.Sequential(nn.LazyConv1d(4, 1), nn.LazyBatchNorm1d()).to(DEVICE))
    assert lazy(x).shape == lazy(x).shape == (3, 4, 9) and lazy[1].num_batches_tracked == 2 and fused(lazy)


def test_an_empty_transposed_output_is_what_it_was():
    def outcome(model):
        try:
            return model(image(2, 2, 2)).shape
        except RuntimeError as error:
            return str(error)

    model = nn.Sequential(nn.ConvTranspose1d(2, 2, 1, padding=1), nn.BatchNorm1d(2)).eval().to(DEVICE)
    assert outcome(model) == outcome(fuse(model))


def test_a_sequential_that_holds_none():
    model = Net(lambda net, x: net.layers[0](x).relu(), layers=nn.Sequential(nn.Conv2d(4, 4, 1), None))
    assert fused(assert_fuses_alike(model, SHAPE))


def test_a_channels_last_volume_of_one_sample_can_be_viewed_as_before(compiled):
    plain = nn.Sequential(nn.Conv3d(2, 4, 1), nn.InstanceNorm3d(4), nn.ReLU()).to(DEVICE)
    x = image(1, 2, 3, 4, 5).to(memory_format=torch.channels_last_3d)
    expected = plain(x)
    got = fuse(plain)(x)
    assert got.stride()[1:] == expected.stride()[1:] and compiled
    assert_near(got.view(-1), expected.view(-1))


@pytest.mark.parametrize("weight, scale, variance, values", [(30, 8, 0, [0, 1e-4]), (1e-3, 0.01, 1, [3e4, -2.9e4])])
def test_an_evaluating_norm_in_float16_stays_in_range(compiled, weight, scale, variance, values):
    model = nn.Sequential(nn.Conv1d(1, 1, 1, bias=False), nn.BatchNorm1d(1)).eval().to(DEVICE, torch.float16)
    for tensor, value in (model[0].weight, weight), (model[1].weight, scale), (model[1].running_var, variance):
        tensor.data.fill_(value)
    x, exact = torch.tensor([[values]], dtype=torch.float16, device=DEVICE), copy.deepcopy(model).double()
    with torch.no_grad():
        torch.testing.assert_close(fuse(model)(x).double(), exact(x.double()), rtol=2e-3, atol=0)
    assert compiled


@pytest.mark.parametrize("kind", [region.Unsupported, AssertionError])
def test_a_region_that_cannot_be_compiled_says_so_once(compiled, monkeypatch, kind):
    def refuse(*_):
        raise kind("for this reason")

    monkeypatch.setattr(region, "Compiled", refuse)
    model, exact = pair(block())
    fuse(model)
    with pytest.warns(UserWarning, match=r"runs unfused on inputs \(2, 4, 5, 6\): .*for this reason") as caught:
        assert_step(model, model, exact), assert_step(model, model, exact)
    assert len(caught) == 1
