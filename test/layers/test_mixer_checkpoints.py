"""Checkpoints of the RWKV-7 and Mamba-3 layers, and the activation of Mamba-3's A."""

import copy

import numpy as np
import pytest
import runners
from mixer_cases import X, fresh, layers_of, load, make, weights_of
from op_test import assert_close
from processes import ROOT

RELEASED = ROOT / "test" / "data" / "saved_0.1_mixers"
UNKNOWN = r'Mamba3: .*A_activation="softplus" for .*A_activation="heavy_tail"'
each_activation = pytest.mark.parametrize("activation", ["softplus", "heavy_tail"])
in_torch, in_paddle = (pytest.mark.runners(hosts=[host]) for host in ("torch", "paddle"))

pytestmark = [
    runners.kernels_in_paddle_and_torch,
    pytest.mark.filterwarnings("ignore:Skip loading"),
]


def parent_of(runner, **layers):
    nn = runners.require_host(runner.host).nn
    return (nn.LayerDict if runner.host == "paddle" else nn.ModuleDict)(layers)


def nested(runner, layer):
    return parent_of(runner, block=parent_of(runner, mixer=layer))


def alone(runner, layer):
    return layer


def through_a_file(runner, model, folder):
    host = runners.require_host(runner.host)
    host.save(model.state_dict(), str(folder / "model"))
    return host.load(str(folder / "model"))


def unrecorded(model):
    return {key: x for key, x in model.state_dict().items() if "A_activation" not in key}


def output_of(runner, layer):
    return runner.array(layer(runner.tensor(X))[0])


def test_the_checkpoints_of_version_0_1(eager):
    """That version made these calls, but for `A_activation`, and saved the weights and outputs."""
    nn, host = layers_of(eager), runners.require_host(eager.host)
    ranks = dict.fromkeys(["decay_rank", "rate_rank", "value_rank", "gate_rank"], 4)
    model = parent_of(
        eager,
        att=nn.RWKV7TimeMix(16, 8, 1, 3, **ranks),
        ffn=nn.RWKV7ChannelMix(16, 24, 1, 3),
        mamba=nn.Mamba3(16, 8, 1, 8, 2, 1.0, 0.01, 0.5, 1e-3, 0.3, True),
    )
    if eager.host == "torch":
        model.to(eager.place)
    weights = host.load(str(RELEASED / ("model.pt" if eager.host == "torch" else "model.pdparams")))
    assert [key for key, _ in model.named_parameters()] == list(weights)  # an optimiser's order
    with pytest.raises(ValueError, match=UNKNOWN):
        load(model, weights)
    model["mamba"].A_activation = "softplus"
    missing = ["mamba.A_activation_index"] if eager.host == "paddle" else []
    assert tuple(load(model, weights)) == (missing, [])
    saved = np.load(RELEASED / "outputs.npz")
    x = eager.tensor(saved["x"])
    for name, layer in model.items():
        y = layer(x, x)[0] if name == "att" else layer(x)[0]
        assert_close(eager.array(y), saved[f"{eager.host}_{name}"], 1e-5, name)


@pytest.mark.parametrize(
    ("activation", "x", "rate", "slope"),
    [
        (None, -4, np.log1p(np.exp(-4)), 1 / (1 + np.exp(4))),
        ("softplus", 2, np.log1p(np.exp(2)), 1 / (1 + np.exp(-2))),
        ("heavy_tail", -4, 1 / 5, 1 / 25),
        ("heavy_tail", 0, 1, 1),
        ("heavy_tail", 1, 2, 1),
        ("heavy_tail", -1e6, 1e-4, 0),  # A_floor
    ],
)
def test_the_decay_of_the_state(eager, activation, x, rate, slope):
    """One token with dt = 1 and nothing to add."""
    layer = layers_of(eager).Mamba3(4, 4, 1, 4, A_activation=activation, device=eager.place)
    projection, weights = np.zeros((20, 4), "float32"), layer.state_dict()
    projection[17, 0] = x
    weights["in_proj.weight"] = eager.tensor(projection)
    weights["dt_bias"] = eager.tensor(np.log(np.expm1(np.ones(1, "float32"))))
    load(layer, weights)
    u = eager.tensor(np.ones((1, 1, 4), "float32"))
    theta, s, *rest = (each.detach() for each in layer(u)[1])
    after = layer(u, (theta, s + 1, *rest))[1][1]
    np.testing.assert_allclose(eager.array(after), np.exp(-rate), rtol=1e-5)
    (grad,) = eager.gradients([after], [layer.in_proj.weight], [(s + 1) / 16])
    np.testing.assert_allclose(eager.array(grad)[17], -slope * np.exp(-rate), rtol=1e-5)


@each_activation
@pytest.mark.parametrize("within", [alone, nested])
def test_a_new_checkpoint_loads_unasked(eager, activation, within, tmp_path):
    source, _ = make(eager, "mamba3", A_activation=activation)
    expected = output_of(eager, source)
    for _ in range(2):  # a layer passes on what it has loaded
        layer, weights = (
            fresh(eager, "mamba3"),
            through_a_file(eager, within(eager, source), tmp_path),
        )
        assert tuple(load(within(eager, layer), weights)) == ([], [])
        assert layer.A_activation == activation
        np.testing.assert_array_equal(output_of(eager, layer), expected)
        source = copy.deepcopy(layer)
    layer.reset_parameters()
    assert layer.A_activation == "softplus"


def test_each_layer_of_a_model_has_its_own_record(eager, tmp_path):
    names = {"a": "heavy_tail", "ab": "softplus", "b": "heavy_tail"}
    source = parent_of(
        eager, **{k: fresh(eager, "mamba3", A_activation=v) for k, v in names.items()}
    )
    model = parent_of(eager, **{key: fresh(eager, "mamba3") for key in names})
    load(model, through_a_file(eager, source, tmp_path))
    assert {key: layer.A_activation for key, layer in model.items()} == names


@each_activation
@pytest.mark.parametrize("within", [alone, nested])
def test_a_refused_load_changes_nothing(eager, activation, within):
    other = {"softplus": "heavy_tail", "heavy_tail": "softplus"}[activation]
    source = within(eager, make(eager, "mamba3", A_activation=activation)[0])
    bare = unrecorded(source)
    key = next(key for key in bare if key.endswith("in_proj.weight"))
    bad_record = {key.replace("in_proj.weight", "A_activation_index"): eager.tensor(np.array([2]))}
    for stated, weights, message in [
        (None, bare, UNKNOWN),
        (None, {key: bare[key]}, UNKNOWN),
        (None, bare | bad_record, r"Mamba3: .*A_activation_index must be \[0\] for softplus"),
        (other, source.state_dict(), f'Mamba3: the layer states .*"{other}", but .*"{activation}"'),
    ]:
        layer = fresh(eager, "mamba3", A_activation=stated)
        before = layer.A_activation, weights_of(eager, layer)
        with pytest.raises(ValueError, match=message):
            load(within(eager, layer), weights)
        np.testing.assert_equal((layer.A_activation, weights_of(eager, layer)), before)


def test_one_checkpoint_does_not_speak_for_the_next(eager):
    layer = fresh(eager, "mamba3")
    for activation in ("heavy_tail", "softplus", "heavy_tail"):
        load(layer, fresh(eager, "mamba3", A_activation=activation).state_dict())
        assert layer.A_activation == activation
    with pytest.raises(ValueError, match=UNKNOWN):
        load(layer, unrecorded(layer))


def test_the_activation_changes_only_with_the_weights(eager):
    layer = fresh(eager, "mamba3")
    model = parent_of(eager, mixer=layer, ffn=fresh(eager, "channel_mix"))
    others = {key: x for key, x in model.state_dict().items() if key.startswith("ffn")}
    wider = layers_of(eager).Mamba3(64, A_activation="heavy_tail").state_dict()
    if eager.host == "paddle":
        assert "mixer.D" in model.set_state_dict(others)[0]
        assert "D" in layer.set_state_dict(wider)[0]
    else:
        assert "mixer.D" in model.load_state_dict(others, strict=False).missing_keys
        with pytest.raises(RuntimeError, match="size mismatch"):
            layer.load_state_dict(wider)
    assert layer.A_activation == "softplus"


def test_a_compiled_layer_follows_a_later_load(eager):
    layer, (source, _) = fresh(eager, "mamba3"), make(eager, "mamba3", A_activation="heavy_tail")
    if eager.host == "paddle":
        runners.require_host("paddle").jit.to_static(layer, full_graph=True)
    else:
        runners.require_host("torch").compiler.reset()
        layer.compile(fullgraph=True, backend="eager")
    output_of(eager, layer)
    load(layer, source.state_dict())
    assert_close(output_of(eager, layer), output_of(eager, source), 1e-5)


@in_torch
def test_pytorchs_keys_are_the_parameters(eager):
    layer = fresh(eager, "normed_mamba3")
    assert list(layer.state_dict()) == [key for key, _ in layer.named_parameters()]


@in_torch
def test_pytorch_reads_paddles_record(eager):
    source = fresh(runners.make("paddle", "eager", "cpu"), "mamba3", A_activation="heavy_tail")
    layer = fresh(eager, "mamba3")
    layer.load_state_dict({key: eager.tensor(x.numpy()) for key, x in source.state_dict().items()})
    assert layer.A_activation == "heavy_tail"


@in_torch
@pytest.mark.parametrize("loader", ["load_model", "tensor by tensor"])
def test_safetensors_need_the_activation_stated(eager, loader, tmp_path):
    accelerate, files = pytest.importorskip("accelerate"), pytest.importorskip("safetensors.torch")
    source, _ = make(eager, "mamba3", A_activation="heavy_tail")
    files.save_model(source, path := str(tmp_path / "model.safetensors"))

    def loaded(**options):
        if loader == "load_model":
            files.load_model(layer := fresh(eager, "mamba3", **options), path)
        else:
            with accelerate.init_empty_weights():
                layer = fresh(eager, "mamba3", **options)
            accelerate.load_checkpoint_in_model(layer, path, {"": "cpu"})
        return output_of(eager, layer.to(eager.place))

    with pytest.raises(ValueError, match=UNKNOWN):
        loaded()
    np.testing.assert_array_equal(loaded(A_activation="heavy_tail"), output_of(eager, source))


@in_torch
@pytest.mark.parametrize("loader", ["in model", "dispatch", "disk", "tensor by tensor"])
@pytest.mark.parametrize("then", ["call", "cast", "copy", "compile"])
def test_accelerate_cannot_load_into_fresh_weights_unasked(eager, loader, then, tmp_path):
    accelerate, files = pytest.importorskip("accelerate"), pytest.importorskip("safetensors.torch")
    if loader == "disk" and then != "call":
        pytest.skip("an offloaded layer can only be called")
    torch, (source, _) = runners.require_host("torch"), make(eager, "normed_mamba3")
    if loader == "dispatch":  # its own parameters then have the values of any fresh layer's
        source = fresh(eager, "normed_mamba3")
    files.save_model(nested(eager, source), path := str(tmp_path / "model.safetensors"))

    def loaded(activation):
        layer = fresh(eager, "normed_mamba3", A_activation=activation)
        model, place = nested(eager, layer), str(layer.D.device)
        if then == "compile":
            torch.compiler.reset()
            layer.compile(backend="eager")
        output_of(eager, layer)
        if loader == "in model":
            accelerate.load_checkpoint_in_model(model, path, {"": place})
        elif loader == "tensor by tensor":
            for key, x in files.load_file(path).items():
                accelerate.utils.set_module_tensor_to_device(model, key, place, x)
        else:
            model.head = torch.nn.ReLU()
            places = {"block": "disk" if loader == "disk" else place, "head": place}
            accelerate.load_checkpoint_and_dispatch(model, path, places, offload_folder=tmp_path)
        if then == "cast":
            layer.double().float()
        return output_of(eager, copy.deepcopy(layer) if then == "copy" else layer)

    with pytest.raises(ValueError, match=UNKNOWN):
        loaded(None)
    assert_close(loaded("heavy_tail"), output_of(eager, source), 1e-5)


@in_torch
def test_from_pretrained_needs_the_activation_stated(eager, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config, activation=None):
            super().__init__(config)
            self.mixer = fresh(eager, "mamba3", A_activation=activation, device=None)
            self.post_init()

    source = Model(transformers.PreTrainedConfig(), "heavy_tail").to(eager.place)
    source.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=UNKNOWN):
        output_of(eager, Model.from_pretrained(tmp_path).to(eager.place).mixer)
    stated = Model.from_pretrained(tmp_path, "heavy_tail").to(eager.place)
    np.testing.assert_array_equal(output_of(eager, stated.mixer), output_of(eager, source.mixer))


@pytest.fixture
def one_rank(tmp_path):
    distributed = runners.require_host("torch").distributed
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield distributed.device_mesh.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


on_pytorchs_cpu = pytest.mark.runners(hosts=["torch"], devices=["cpu"])


@on_pytorchs_cpu
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("loader", ["state_dict", "get_model_state_dict", "stateful"])
def test_a_distributed_checkpoint_needs_it_stated(eager, loader, sharded, one_rank, tmp_path):
    from torch.distributed import checkpoint, fsdp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    source = fresh(eager, "mamba3", A_activation="heavy_tail")
    checkpoint.save({"model": source.state_dict()}, checkpoint_id=(path := tmp_path / "model"))

    def loaded(activation):
        layer = fresh(eager, "mamba3", A_activation=activation)
        if sharded:
            fsdp.fully_shard(layer, mesh=one_rank)
        if loader == "stateful":
            checkpoint.load({"model": layer}, checkpoint_id=path)
        elif loader == "state_dict":
            checkpoint.load({"model": (weights := layer.state_dict())}, checkpoint_id=path)
            layer.load_state_dict(weights)
        else:
            checkpoint.load({"model": (weights := get_model_state_dict(layer))}, checkpoint_id=path)
            set_model_state_dict(layer, weights)
        return output_of(eager, layer)

    with pytest.raises(ValueError, match=UNKNOWN):
        loaded(None)
    np.testing.assert_array_equal(loaded("heavy_tail"), output_of(eager, source))


@on_pytorchs_cpu
@pytest.mark.parametrize(
    "tool", ["none", "DDP", "fully_shard", "dispatch", "compile", "dispatch and compile"]
)
def test_fresh_weights_may_be_initialised_and_trained(eager, tool, one_rank):
    from torch.distributed import fsdp

    torch, outputs = runners.require_host("torch"), []
    for activation in (None, "softplus"):
        torch.manual_seed(0)
        model = layer = fresh(eager, "mamba3", A_activation=activation)
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=0.2)
        layer.dt_bias = torch.nn.Parameter(torch.rand(4))
        if tool == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(layer)
        elif tool == "fully_shard":
            fsdp.fully_shard(layer, mesh=one_rank)
        elif "dispatch" in tool:
            move = pytest.importorskip("accelerate.utils").set_module_tensor_to_device
            for key, x in layer.state_dict().items():
                move(layer, key, "cpu", x.clone())
        if "compile" in tool:
            torch.compiler.reset()
            layer.compile(fullgraph=True, backend="eager")
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(2):
            model(eager.tensor(X))[0].square().mean().backward()
            earlier = layer.state_dict()
            optimizer.step()
        layer.load_state_dict(earlier)
        outputs.append(output_of(eager, model))
    np.testing.assert_array_equal(*outputs)


@in_torch
def test_fresh_weights_may_be_averaged_and_lent(eager):
    torch = runners.require_host("torch")
    (source, _), layer, average = make(eager, "mamba3"), *(fresh(eager, "mamba3") for _ in "ab")
    for key, x in average.state_dict().items():
        x.copy_(source.state_dict()[key])
    lent = torch.func.functional_call(layer, dict(source.named_parameters()), eager.tensor(X))[0]
    for y in (output_of(eager, average), eager.array(lent)):
        np.testing.assert_array_equal(y, output_of(eager, source))


@in_torch
def test_an_empty_layer_records_nothing(eager):
    """`torch.distributed.checkpoint` fills a layer's own state dict, and then loads that."""
    layer = fresh(eager, "mamba3", device="meta").to_empty(device=eager.place)
    with pytest.raises(ValueError, match=UNKNOWN):
        layer.load_state_dict(layer.state_dict())


@in_paddle
def test_paddles_record_loads_tensor_by_tensor(eager):
    layer, (source, _) = fresh(eager, "mamba3"), make(eager, "mamba3", A_activation="heavy_tail")
    for key, tensor in layer.state_dict().items():
        tensor.set_value(source.state_dict()[key])
    np.testing.assert_array_equal(output_of(eager, layer), output_of(eager, source))


@in_paddle
@pytest.mark.parametrize("way", ["to", "decorate", "train", "use_hook=False"])
def test_paddles_record_survives(eager, way, tmp_path):
    paddle = runners.require_host("paddle")
    source, layer = fresh(eager, "mamba3"), fresh(eager, "mamba3")
    load(source, fresh(eager, "mamba3", A_activation="heavy_tail").state_dict())
    for each in (source, layer):
        if way == "to":
            each.to(dtype="bfloat16")
        elif way == "decorate":
            paddle.amp.decorate(each, level="O2", dtype="bfloat16")
    if way == "train":
        source(eager.tensor(X))[0].sum().backward()
        paddle.optimizer.AdamW(0.5, parameters=source.parameters(), weight_decay=1.0).step()
    paddle.save(source.state_dict(use_hook=way != "use_hook=False"), str(tmp_path / "model"))
    assert layer.set_state_dict(paddle.load(str(tmp_path / "model"))) == ([], [])
    assert layer.A_activation == "heavy_tail"
    np.testing.assert_equal(weights_of(eager, layer), weights_of(eager, source))


@in_paddle
@pytest.mark.parametrize("stated", [None, "heavy_tail"])
def test_a_saved_program_keeps_the_activation(eager, stated, tmp_path):
    paddle = runners.require_host("paddle")
    source, _ = make(eager, "mamba3", A_activation="heavy_tail")
    load(layer := fresh(eager, "mamba3", A_activation=stated), source.state_dict())
    spec = [paddle.static.InputSpec([-1, -1, 32])]
    paddle.jit.save(paddle.jit.to_static(layer, spec, full_graph=True), str(tmp_path / "model"))
    loaded = paddle.jit.load(str(tmp_path / "model"))
    assert_close(output_of(eager, loaded), output_of(eager, source), 1e-5)


@in_paddle
def test_a_static_program_needs_the_activation_stated(eager):
    paddle = runners.require_host("paddle")
    from runners.paddle_runner import static_program

    source, _ = make(eager, "mamba3", A_activation="heavy_tail")
    weights = {key: eager.array(x) for key, x in source.state_dict().items()}
    with static_program() as program, paddle.static.scope_guard(paddle.static.Scope()):
        with pytest.raises(ValueError, match=UNKNOWN):
            fresh(eager, "mamba3").set_state_dict(weights)
        layer = fresh(eager, "mamba3", A_activation="heavy_tail")
        y, _ = layer(paddle.static.data("x", [-1, -1, 32]))
        executor = paddle.static.Executor(eager.place)
        executor.run(paddle.static.default_startup_program())
        layer.set_state_dict(weights)
        (y,) = executor.run(program, {"x": X}, [y])
    assert_close(y, output_of(eager, source), 1e-5)
