"""The scans against outside implementations, which also checks the references."""

import importlib.util
import inspect
import os
from functools import partial
from unittest import mock

import conv_cases
import delta_rule_cases
import gated_delta_cases
import mamba2_cases
import mamba3_cases
import numpy as np
import pytest
import runners
from op_test import DTYPES, TOLERANCES, assert_close, normal, widened
from reference import conv, gated_delta, mamba2, mamba3, norm, rwkv7
from test_fused_mamba2_scan import TEST as MAMBA2
from test_fused_mamba3_mimo_scan import TEST as MIMO
from test_fused_mamba3_scan import TEST as SCAN
from test_gated_delta_rule import TEST as GATED
from test_generalized_delta_rule import TEST as RULE

from benchmark import mamba_peer

torch = runners.require_host("torch")

from seqfuse.torch import nn  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.runners(hosts=["torch"], modes=["eager"])]
on_the_gpu = pytest.mark.runners(hosts=["torch"], devices=["gpu"])


@pytest.fixture
def untuned():
    """Any configuration of a Triton kernel that fits will do here."""
    pytest.importorskip("triton")
    from benchmark import triton_tuning

    with triton_tuning.borrowed():
        yield


@pytest.fixture
def mamba_ssm(untuned):
    if not importlib.util.find_spec("mamba_ssm"):
        pytest.skip("mamba_ssm is not installed")
    return mamba_peer


def compare(runner, ours, theirs, reference, inputs, slack):
    """The peer is within `slack` of float64, and our error is at most 1.5 times its error."""
    expected, backward = reference(**widened(inputs))
    outputs, _ = runner.run(ours, inputs)
    seeds = [np.random.default_rng(0).standard_normal(y.shape).astype(y.dtype) for y in outputs]
    grads = backward(*(seed.astype(float) for seed in seeds))
    results = [runner.run(function, inputs, grads, seeds) for function in (ours, theirs)]
    exact = dict(enumerate(expected)) | grads
    for name, wanted in exact.items():
        mine, peers = ((dict(enumerate(values)) | own)[name] for values, own in results)
        errors = [
            np.linalg.norm(x.astype(float) - wanted) / np.linalg.norm(wanted) for x in (mine, peers)
        ]
        print(f"{name}: {errors[0]:.1e} against the peer's {errors[1]:.1e}")
        assert errors[1] <= slack, name
        assert errors[0] <= max(1.5 * errors[1], 1e-6), name


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.runners(hosts=["torch"], devices=["cpu"])
def test_rwkv_ops_native_op_takes_the_same_arguments(eager, masked, head_first):
    with mock.patch.dict(os.environ, KERAS_BACKEND="torch", KERNEL_TYPE="native"):
        native = pytest.importorskip("rwkv_ops.rwkv7_kernel.native_keras_op").generalized_delta_rule
    inputs = RULE.rounded(
        delta_rule_cases.make_case((2, 21, 3, 16, 16), 1, head_first=head_first), "float32"
    )
    kept = np.arange(42).reshape(2, 21) % 4 != 0 if masked else np.ones((2, 21), bool)
    kept = torch.tensor(kept).float()

    def call(function, **tensors):
        y, state = function(*tensors.values(), True, head_first, 16, kept if masked else None)
        if function is native:  # the two differences
            y = y * kept[:, :, None, None]
            y = y.transpose(1, 2) if head_first else y
        return y, state

    seeds = [inputs["v"], np.concatenate([inputs["initial_state"]] * 2)]
    ours, theirs = (
        eager.run(lambda f=function, **x: call(f, **x), inputs, inputs, seeds)
        for function in (eager.F.generalized_delta_rule, native)
    )
    for mine, peers in zip(
        [*ours[0], *ours[1].values()], [*theirs[0], *theirs[1].values()], strict=True
    ):
        assert_close(mine, peers, TOLERANCES["float32"])


@on_the_gpu
@pytest.mark.parametrize(("dim", "repeats"), [(64, False), (128, False), (64, True)])
def test_flash_linear_attention(eager, dim, repeats, untuned):
    chunk_rwkv7 = pytest.importorskip("fla.ops.rwkv7").chunk_rwkv7
    case = delta_rule_cases.make_case((2, 200, 4, dim, dim), 2, decay="log")
    if repeats:  # the state then settles, and the gradients of a and b are small differences
        case.inputs["b"] = -0.98 * case.inputs["a"]
        for name in "rwkvab":
            case.inputs[name][:, 50:146] = case.inputs[name][:, 50:51]

    def theirs(initial_state, **tokens):
        y, state = chunk_rwkv7(**tokens, initial_state=initial_state.mT, output_final_state=True)
        return y, state.mT

    compare(
        eager,
        lambda **x: eager.F.generalized_delta_rule(**x, decay="log"),
        theirs,
        lambda **x: rwkv7.generalized_delta_rule(**x, decay="log"),
        RULE.rounded(case, "bfloat16"),
        slack=0.2 if repeats else 2e-2,
    )


@on_the_gpu
def test_mamba_ssms_scan(eager, mamba_ssm):
    scan = mamba_ssm.kernel("mamba3_siso_combined", "mamba3_siso_combined")
    case = mamba3_cases.make_case((2, 256, 8, 64, 128), True, 2)
    case.dtypes = dict.fromkeys(["q_bias", "k_bias", "d"], "float32")
    inputs = SCAN.rounded(case, "bfloat16")
    inputs["angles"] = inputs["angles"].astype(inputs["v"].dtype).astype("float32")  # as it does

    def theirs(**x):
        state = tuple(x.pop(name) for name in mamba3.STATE)
        return (scan(*x.values(), state),)

    compare(
        eager, lambda **x: SCAN.call(eager.F, **x), theirs, mamba3.fused_mamba3_scan, inputs, 5e-2
    )


@on_the_gpu
@pytest.mark.parametrize("kind", ["gated", "limited", "real_gates"])
def test_mamba_ssms_mamba2_scan(eager, kind, mamba_ssm):
    scan = mamba_ssm.load("ops.triton.ssd_combined").mamba_chunk_scan_combined
    options = {"without": "z", "dt_limit": (0.05, 0.3)} if kind == "limited" else {}
    case = MAMBA2.with_states((2, 512, 16, 64, 128), groups=2, chunk_size=128, **options)
    if kind == "real_gates":
        mamba2_cases.give_real_gates(case)
    case.dtypes = dict.fromkeys(["A", "D", "dt_bias"], "float32")
    scans = eager.F.fused_mamba2_scan, scan, mamba2.fused_mamba2_scan
    inputs = MAMBA2.rounded(case, "bfloat16")
    compare(eager, *(partial(each, **case.attrs) for each in scans), inputs, 5e-2)


@on_the_gpu
@pytest.mark.parametrize("normed", [False, True], ids=["gated", "normed"])
def test_mamba_ssms_multi_input_scan(eager, normed, mamba_ssm):
    pytest.importorskip("tilelang")
    scan = mamba_ssm.load("ops.tilelang.mamba3.mamba3_mimo").mamba3_mimo
    if normed and "outproj_norm_weight" not in inspect.signature(scan).parameters:
        pytest.skip("this version of mamba_ssm has no norm in its multi-input scan")
    without = [] if normed else ["norm_weight"]
    case = mamba3_cases.make_case((2, 256, 8, 64, 128), rank=4, without=without)
    case.dtypes = dict.fromkeys(["q_bias", "k_bias", "d", *mamba3.WEIGHTS], "float32")
    inputs = MIMO.rounded(case, "bfloat16")

    def theirs(norm_weight=None, **x):
        names = [*mamba3.INPUTS[:8], *mamba3.WEIGHTS[:3], *mamba3.INPUTS[8:]]
        norm = {"fuse_pregate_headwise_rms_norm": True, "outproj_norm_weight": norm_weight}
        return (scan(*map(x.get, names), 16, 4, torch.bfloat16, **(norm if normed else {})),)

    compare(
        eager,
        lambda **x: MIMO.call(eager.F, **x),
        theirs,
        mamba3.fused_mamba3_mimo_scan,
        inputs,
        0.1,
    )


@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["cpu"])
def test_the_mamba2_scan_of_transformers(eager):
    module = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")
    theirs = inspect.unwrap(module.mamba2_chunk_scan)  # which would hand the call to a kernel
    options = {"groups": 2, "without": "z", "chunk_size": 32, "dt_limit": (0.05, 0.3)}
    case = MAMBA2.with_states((2, 80, 4, 16, 24), **options)
    inputs = MAMBA2.rounded(case, "float32")
    seeds = [inputs["x"], inputs["initial_states"]]
    expected, backward = mamba2.fused_mamba2_scan(**widened(inputs), **case.attrs)
    expected_grads = backward(*(seed.astype(float) for seed in seeds))
    for scan in (eager.F.fused_mamba2_scan, theirs):
        outputs, grads = eager.run(
            lambda x, scan=scan, **others: scan(x, **others, **case.attrs), inputs, inputs, seeds
        )
        for name, wanted in (dict(enumerate(expected)) | expected_grads).items():
            actual = (dict(enumerate(outputs)) | grads)[name]
            assert_close(actual, wanted, TOLERANCES["float32"], str(name))


@on_the_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_mamba_ssms_bwd_dtrap_ddt(eager, dtype, mamba_ssm):
    backward = mamba_ssm.kernel("mamba3_mimo_utils", "bwd_dtrap_ddt_triton")
    values = np.random.default_rng(0).standard_normal((4, 2, 4, 128), "float32")
    inputs = dict(zip(["trap", "dt", "dfactor", "dgamma_diag"], values, strict=True))
    inputs["trap"] = inputs["trap"].astype(DTYPES[dtype])
    compare(
        eager,
        eager.F.bwd_dtrap_ddt,
        lambda **x: backward(*x.values(), 16),
        mamba3.bwd_dtrap_ddt,
        inputs,
        1e-2,
    )


@on_the_gpu
@pytest.mark.parametrize("options", [{}, {"is_outproj_norm": True, "ngroups": 2}], ids=str)
def test_mamba_ssms_module(eager, options, mamba_ssm):
    torch.manual_seed(0)
    module = mamba_ssm.load("modules.mamba3")
    activation = "heavy_tail" if hasattr(module, "heavy_tail_activation") else "softplus"
    theirs = module.Mamba3(256, **options).cuda()
    ours = nn.Mamba3(256, **options, A_activation=activation).cuda()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.mul_(1 + torch.randn_like(parameter) / 3)
        ours.load_state_dict(theirs.state_dict())
        u = torch.randn(2, 256, 256, device="cuda")
        # Its kernels work in bfloat16 whatever they are given.
        assert_close(*eager.arrays([ours(u)[0], theirs(u)]), 2 * TOLERANCES["bfloat16"])


@pytest.mark.parametrize(
    ("model", "function"),
    [
        ("qwen3_5", "torch_chunk_gated_delta_rule"),
        ("qwen3_5", "torch_recurrent_gated_delta_rule"),
        ("kimi_linear", "chunk_kimi_delta_attention"),
        ("kimi_linear", "recurrent_kimi_delta_attention"),
    ],
)
@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["cpu"])
def test_the_gated_delta_rules_of_transformers(eager, model, function):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    theirs = inspect.unwrap(getattr(module, function))  # which would hand the call to a kernel
    per_channel = model == "kimi_linear"
    shape = (2, 80, 4 if per_channel else 2, 4, 16, 24)
    case = gated_delta_cases.make_case(shape, per_channel, use_qk_l2norm_in_kernel=True)
    inputs = GATED.rounded(case, "float32")
    seeds = [inputs["v"], inputs["initial_state"]]
    expected, backward = gated_delta.gated_delta_rule(**widened(inputs), **case.attrs)
    expected = [*expected, *backward(*(seed.astype(float) for seed in seeds)).values()]
    for rule in (eager.F.gated_delta_rule, theirs):

        def call(initial_state, rule=rule, **tokens):
            return rule(*tokens.values(), initial_state=initial_state, **case.attrs)

        outputs, grads = eager.run(call, inputs, inputs, seeds)
        for actual, wanted in zip([*outputs, *grads.values()], expected, strict=True):
            assert_close(actual, wanted, TOLERANCES["float32"])


def gated_delta_case(kind, per_channel):
    make = partial(gated_delta_cases.make_case, per_channel=per_channel)
    if kind == "fused":
        return make((2, 300, 8, 16, 128, 128), **gated_delta_cases.FUSED)
    if kind == "mixed_decays":
        return make((2, 300, 2, 4, 128, 128), log_decay=[0, -5, -30])
    if kind == "64k_tokens":
        case = make((1, 65536, 1, 1, 64, 64))
        case.inputs["g"] /= 1000
        return case
    # Beta near 2 on nearly equal keys makes the state swing, and hardly shrink.
    case = make((2, 300, 2, 4, 128, 128), use_qk_l2norm_in_kernel=True)
    case.inputs["k"] = case.inputs["k"][:, :1] + case.inputs["k"] / 20
    case.inputs["beta"] = 2 - case.inputs["beta"] / 20
    case.inputs["g"] /= 100
    return case


@on_the_gpu
@pytest.mark.parametrize("per_channel", [False, True], ids=["per_head", "per_channel"])
@pytest.mark.parametrize(
    ("kind", "slack"),
    [("fused", 5e-2), ("mixed_decays", 5e-2), ("64k_tokens", 5e-2), ("reflections", 1)],
)
def test_flash_linear_attentions_gated_delta_rules(eager, kind, slack, per_channel, untuned):
    if not per_channel:
        pytest.importorskip("triton", "3.7.1")  # or the peer refuses its backward pass on Hopper
    name = "kda" if per_channel else "gated_delta_rule"
    theirs = getattr(pytest.importorskip(f"fla.ops.{name}"), f"chunk_{name}")
    case = gated_delta_case(kind, per_channel)
    case.dtypes = dict.fromkeys(["g", "beta", "A_log", "dt_bias"], "float32")
    rules = eager.F.gated_delta_rule, theirs, gated_delta.gated_delta_rule
    compare(
        eager,
        *(partial(rule, **case.attrs) for rule in rules),
        GATED.rounded(case, "bfloat16"),
        slack,
    )


def check_against_reference(runner, functions, reference, inputs):
    """Each function's one output, and every gradient, in float32."""
    inputs = {name: x.astype("float32") for name, x in inputs.items()}
    (expected, *_), backward = reference(**widened(inputs))
    seed = inputs["x"][..., ::-1].copy()
    expected_grads = backward(seed.astype(float))
    for function in functions:
        (y,), grads = runner.run(function, inputs, inputs, [seed])
        assert_close(y, expected, TOLERANCES["float32"])
        for name, wanted in expected_grads.items():
            assert_close(grads[name], wanted, TOLERANCES["float32"], name)


@pytest.mark.parametrize("width", [2, 4, 8])
@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["cpu"])
def test_pytorchs_conv1d(eager, width):
    def theirs(x, weight, bias, initial_state):
        line = torch.cat([initial_state, x.mT], 2)
        z = torch.nn.functional.conv1d(line, weight[:, None], bias, groups=len(weight))
        return (torch.nn.functional.silu(z).mT,)

    check_against_reference(
        eager,
        [lambda **x: eager.F.causal_conv1d(**x, activation="silu")[:1], theirs],
        partial(conv.causal_conv1d, activation="silu"),
        conv_cases.make_case((2, 70, 12), width).inputs,
    )


@pytest.mark.parametrize(
    ("model", "name", "options"),
    [
        ("qwen3_5", "Qwen3_5RMSNormGated", {}),
        ("kimi_linear", "KimiLinearRMSNormGated", {"activation": "sigmoid"}),
        ("zamba2", "Zamba2RMSNormGated", {"norm_before_gate": False, "group_size": 16}),
    ],
)
@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["cpu"])
def test_the_gated_norms_of_transformers(eager, model, name, options):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    layer = getattr(module, name)(48, group_size=16)  # which the first two ignore

    def theirs(x, gate, weight):
        return (torch.func.functional_call(layer, {"weight": weight}, (x, gate)),)

    check_against_reference(
        eager,
        [lambda **x: (eager.F.fused_gated_rms_norm(**x, **options),), theirs],
        partial(norm.fused_gated_rms_norm, **options),
        {"x": normal(2, 5, 48), "gate": normal(2, 5, 48), "weight": normal(48)},
    )
