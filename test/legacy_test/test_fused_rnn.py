"""fused_lstm and fused_gru. On the GPU, each runs on every path."""

import functools
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import rnn_cases
from op_test import DTYPES, GPU_DTYPES, OpTest, assert_close, widened
from reference import rnn
from rnn_cases import force_kernel, make_case, require_h100
from runners import kernels_in_paddle_and_torch

MASTER_WEIGHTS = dict.fromkeys(["weight_ih", "weight_hh", "bias_ih", "initial_h", 1], "float32")
each_kernel = pytest.mark.parametrize(
    ("path", "dtype"), list(product(["stepwise", *rnn_cases.KERNELS], GPU_DTYPES))
)


class RnnTest(OpTest):
    random_count = 40
    gpu_dtypes = GPU_DTYPES
    autocasts = ("x",)
    tolerance = staticmethod(rnn_cases.tolerance)

    @pytest.mark.runners(devices=["gpu"])
    @each_kernel
    def test_the_other_paths(self, eager, path, dtype, monkeypatch):
        force_kernel(monkeypatch, path)
        monkeypatch.setattr(self, "random_case", functools.partial(self.random_case, kernel=path))
        self.test_random_cases(eager, dtype)

    @pytest.mark.runners(devices=["gpu"])
    @each_kernel
    def test_each_kernel_repeats_bit_for_bit(self, eager, path, dtype, monkeypatch):
        force_kernel(monkeypatch, path)
        cell, lengths = self.op.removeprefix("fused_"), 7 - np.arange(37) % 8
        case = make_case(cell, (37, 7, 8, 100 if path == "narrow" else 300), None, lengths)
        self.check_twice(eager, dtype, case)

    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    @pytest.mark.parametrize("seq_len", [1, 40], ids=["one_token", "forward_in_float32"])
    def test_half_results_repeat_bit_for_bit(self, eager, dtype, seq_len):
        self.check_twice(
            eager, dtype, make_case(self.op.removeprefix("fused_"), (3, seq_len, 8, 24))
        )

    @pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["cpu"])
    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    @pytest.mark.parametrize("batch_size", [1, 7, 101])
    def test_any_number_of_threads_gives_the_same_bits(self, eager, batch_size, dtype, monkeypatch):
        """With few sequences the threads share out the weights, and with many the sequences."""
        cell, lengths = self.op.removeprefix("fused_"), 6 - np.arange(batch_size) % 7
        proj_size = 150 if cell == "lstm" and batch_size == 7 else 0
        case = make_case(cell, (batch_size, 6, 8, 211), None, lengths, proj_size)
        results = []
        for threads in "135":
            monkeypatch.setenv("SEQFUSE_NUM_THREADS", threads)
            results.append([x.tobytes() for x in self.check(eager, dtype, case)])
        assert results[0] == results[1] == results[2]

    def check_twice(self, eager, dtype, case):
        """Each eager run also checks that the inputs are unchanged."""
        first, second = (self.check(eager, dtype, case) for _ in range(2))
        assert [x.tobytes() for x in first] == [x.tobytes() for x in second]

    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    def test_float32_weights_beside_half_inputs(self, eager, dtype):
        self.check(eager, dtype, replace(self.cases["ragged"], dtypes=MASTER_WEIGHTS))

    @pytest.mark.parametrize("seq_len", [1, 5])
    def test_a_float32_state_keeps_its_dtype(self, runner, seq_len):
        cell = self.op.removeprefix("fused_")
        states = [*rnn_cases.STATES[cell], *range(1, 1 + len(rnn_cases.STATES[cell]))]
        case = make_case(cell, (3, seq_len, 8, 24))
        self.check(runner, "bfloat16", replace(case, dtypes=dict.fromkeys(states, "float32")))

    def dtype_of(self, key, case, dtype, before_autocast=None):
        if before_autocast and key == 1 and "initial_h" in case.inputs:
            return super().dtype_of("initial_h", case, before_autocast)
        if before_autocast and key == (2 if self.op == "fused_lstm" else 1):
            return "float32"
        return super().dtype_of(key, case, dtype)


class TestFusedLstm(RnnTest):
    op = "fused_lstm"
    reference = staticmethod(rnn.fused_lstm)
    random_case = staticmethod(functools.partial(rnn_cases.random_case, "lstm"))
    cases = {
        "bare": replace(make_case("lstm", (2, 5, 6, 16), (), time_major=True), unused=(1, 2)),
        "ragged": make_case(
            "lstm",
            (4, 5, 7, 21),
            None,
            [1, 5, 0, 3],
            reverse=True,
            return_cells=True,
            precision="fp32",
        ),
        "projected": make_case("lstm", (3, 4, 5, 12), ["bias_ih"], [4, 2, 3], 6, save=False),
    }


class TestFusedGru(RnnTest):
    op = "fused_gru"
    reference = staticmethod(rnn.fused_gru)
    random_case = staticmethod(functools.partial(rnn_cases.random_case, "gru"))
    cases = {
        "bare": replace(make_case("gru", (2, 5, 6, 16), (), precision="bf16"), unused=(0,)),
        "ragged": make_case(
            "gru", (4, 5, 7, 21), None, [1, 5, 0, 3], reverse=True, precision="fp32"
        ),
    }


TESTS = {"lstm": TestFusedLstm(), "gru": TestFusedGru()}
MODES = [("float32", "fp32"), ("float32", "tf32"), ("bfloat16", "tf32"), ("float16", "tf32")]
each_cell = pytest.mark.parametrize("cell", TESTS)
each_mode = pytest.mark.parametrize(("dtype", "precision"), MODES)


def float32(case):
    return {
        name: x.astype("float32") if x.dtype.kind == "f" else x for name, x in case.inputs.items()
    }


@each_cell
@each_mode
@pytest.mark.runners(hosts=["torch"])
@pytest.mark.thorough(mode="fallback")
def test_the_tolerance_holds_over_4096_steps(eager, cell, dtype, precision):
    TESTS[cell].check(eager, dtype, make_case(cell, (2, 4096, 16, 40), precision=precision))


@pytest.mark.runners(modes=["eager"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "options",
    [
        {"lengths": [40, 0, 7], "reverse": True, "return_cells": True},
        {"time_major": True, "save": False},
        {"proj_size": 8},
    ],
    ids=["ragged", "unsaved", "projected"],
)
@pytest.mark.parametrize("hidden", [21, 22])
def test_a_small_half_lstm_whose_forward_pass_is_exact(eager, dtype, options, hidden):
    case = make_case("lstm", (3, 40, 7, hidden), **options)
    TESTS["lstm"].check(eager, dtype, case)
    TESTS["lstm"].check(eager, dtype, replace(case, dtypes=MASTER_WEIGHTS))


@each_cell
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
@pytest.mark.parametrize(
    ("dtype", "precision", "batch_size", "hidden"),
    [
        ("float32", "tf32", 72, 1728),
        ("float32", "tf32", 512, 512),
        ("float32", "tf32", 5, 1150),
        ("float32", "tf32", 75, 512),
        ("bfloat16", "tf32", 230, 481),
        ("float16", "tf32", 16, 256),
        ("float32", "fp32", 16, 1728),
        ("float32", "fp32", 35, 1301),
        ("float32", "fp32", 3, 650),
        ("float32", "bf16", 33, 1500),
        ("bfloat16", "tf32", 72, 1728),
        ("bfloat16", "tf32", 100, 300),
        ("bfloat16", "tf32", 512, 512),
        ("float16", "tf32", 72, 1727),
        ("float16", "tf32", 16, 1024),
        ("float16", "tf32", 64, 2048),
        ("float32", "tf32", 64, 2048),
    ],
)
def test_large_layers_run_persistently(
    eager, cell, dtype, precision, batch_size, hidden, monkeypatch
):
    require_h100()
    monkeypatch.setenv("SEQFUSE_RNN_PATH", "persistent")
    lengths = 6 - np.arange(batch_size) % 7
    case = make_case(
        cell, (batch_size, 6, 24, hidden), None, lengths, reverse=True, precision=precision
    )
    TESTS[cell].check(eager, dtype, case)


@each_cell
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
@pytest.mark.parametrize(
    ("path", "dtype", "precision", "batch_size", "hidden"),
    [
        *[(path, "float32", "tf32", 75, 500) for path in ("cluster", "grid", "slim", "bulk")],
        *[(path, "float32", "bf16", 900, 300) for path in ("grid", "slim", "bulk")],
        *[(path, "float16", "tf32", 130, 1150) for path in ("grid", "slim", "bulk")],
        ("cluster", "float32", "bf16", 300, 200),
        ("cluster", "float16", "tf32", 130, 400),
    ],
)
def test_each_kernel_with_several_chunks(
    eager, cell, path, dtype, precision, batch_size, hidden, monkeypatch
):
    require_h100()
    force_kernel(monkeypatch, path)
    lengths = 5 - np.arange(batch_size) % 6
    case = make_case(cell, (batch_size, 5, 8, hidden), None, lengths, precision=precision)
    TESTS[cell].check(eager, dtype, case)


@each_cell
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
@pytest.mark.parametrize(
    ("dtype", "batch_size", "hidden"),
    [
        ("float32", 1, 257),
        ("bfloat16", 17, 768),
        ("float32", 32, 1024),
        ("float16", 9, 1281),
        ("bfloat16", 41, 1792),
        ("float32", 3, 2001),
    ],
)
def test_each_width_of_the_slim_kernel(eager, cell, dtype, batch_size, hidden, monkeypatch):
    require_h100()
    force_kernel(monkeypatch, "slim")
    lengths = 9 - np.arange(batch_size) % 10
    TESTS[cell].check(eager, dtype, make_case(cell, (batch_size, 9, 8, hidden), None, lengths))


@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
@each_mode
@pytest.mark.parametrize(("hidden", "proj_size"), [(100, 33), (1024, 320)])
def test_a_projected_layer_runs_persistently(
    eager, dtype, precision, hidden, proj_size, monkeypatch
):
    require_h100()
    monkeypatch.setenv("SEQFUSE_RNN_PATH", "persistent")
    options = {"reverse": True, "precision": precision}
    case = make_case(
        "lstm", (13, 30, 24, hidden), None, 30 - np.arange(13) * 5 % 31, proj_size, **options
    )
    TESTS["lstm"].check(eager, dtype, case)


@each_cell
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
@pytest.mark.parametrize("path", rnn_cases.KERNELS)
def test_tf32_has_more_range_than_float16(eager, cell, path, monkeypatch):
    """One row starts from a huge h, which tiny weights bring down. The others lose nothing."""
    force_kernel(monkeypatch, path)
    case = make_case(cell, (3, 4, 8, 100 if path == "narrow" else 320))
    case.inputs["initial_h"][1] *= 1e12
    case.inputs["weight_hh"] *= 1e-12
    TESTS[cell].check(eager, "float32", case)


@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
@pytest.mark.parametrize("path", ["narrow", "cluster", "slim", "bulk", "token"])
def test_only_a_test_insists_on_its_kernel(eager, path, monkeypatch):
    case = make_case("gru", (2, 9, 4, 7), precision="tf32")
    monkeypatch.setenv("SEQFUSE_TEST_PATH", path)
    with pytest.raises(ValueError, match=f"SEQFUSE_TEST_PATH is '{path}', but this GPU has no"):
        TESTS["gru"].check(eager, "float32", case)
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")  # a scan's
    monkeypatch.setenv("SEQFUSE_RNN_PATH", path if path in rnn_cases.KERNELS else "")
    TESTS["gru"].check(eager, "float32", case)


@each_cell
@each_mode
@pytest.mark.parametrize("optional", [None, ()], ids=["all", "bare"])
def test_one_token_that_saves_nothing(eager, cell, dtype, precision, optional):
    cells = {"return_cells": True} if cell == "lstm" else {}
    case = make_case(cell, (3, 1, 7, 21), optional, precision=precision, save=False, **cells)
    TESTS[cell].check(eager, dtype, case)


@each_cell
@pytest.mark.runners(hosts=["torch"])
@pytest.mark.parametrize("optional", [None, ()], ids=["all", "bare"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_infinite_input_saturates_one_tokens_gates(eager, cell, optional, dtype):
    test = TESTS[cell]
    case = make_case(cell, (3, 1, 300, 20), optional, save=False, precision="fp32")
    outputs = []
    for value in (np.inf, 1e30):
        case.inputs["x"][1, 0, 290] = value
        inputs = test.rounded(case, dtype)
        outputs.append(eager.run(lambda **x: test.call(eager.F, **x, **case.attrs), inputs)[0][0])
    assert outputs[0].tobytes() == outputs[1].tobytes()


@each_cell
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
@pytest.mark.parametrize("optional", [None, ()], ids=["all", "bare"])
@pytest.mark.parametrize(
    ("dtype", "batch_size", "input_size", "hidden"),
    [
        ("float32", 1, 129, 301),
        ("float32", 33, 300, 650),
        ("bfloat16", 64, 258, 1150),
        ("float16", 128, 516, 1096),
        ("bfloat16", 17, 4, 1604),
    ],
)
def test_one_token_in_a_wide_layer(
    eager, cell, optional, dtype, batch_size, input_size, hidden, monkeypatch
):
    require_h100()
    force_kernel(monkeypatch, "token")
    for precision in ("tf32", "fp32") if dtype == "float32" else ("tf32",):
        case = make_case(cell, (batch_size, 1, input_size, hidden), optional, precision=precision)
        TESTS[cell].check(eager, dtype, case)


@each_cell
@pytest.mark.runners(modes=["eager"], devices=["cpu"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("batch_size", [1, 3, 4])
def test_few_rows_times_whole_and_partial_panels(eager, cell, dtype, batch_size):
    TESTS[cell].check(eager, dtype, make_case(cell, (batch_size, 9, 4, 70)))


@each_cell
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("batch_size", "time_major"), [(1, False), (3, True)])
def test_y_serves_as_the_previous_h(eager, cell, reverse, batch_size, time_major):
    options = {"reverse": reverse, "time_major": time_major}
    TESTS[cell].check(eager, "float32", make_case(cell, (batch_size, 5, 7, 20), (), **options))


@each_cell
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
@pytest.mark.parametrize(("dtype", "hidden"), [("float32", 650), ("float16", 301)])
def test_large_products_with_unaligned_rows(eager, cell, dtype, hidden):
    TESTS[cell].check(eager, dtype, make_case(cell, (300, 12, hidden + 2, hidden)))
    TESTS[cell].check(eager, dtype, make_case(cell, (70, 1, 1150, 1150), save=False))


@each_cell
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
def test_large_tf32_products_that_take_transposed_copies(eager, cell):
    TESTS[cell].check(eager, "float32", make_case(cell, (300, 12, 660, 652)))


@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
def test_a_batch_whose_states_crowd_the_weights_out_of_shared_memory(eager):
    TESTS["lstm"].check(eager, "float32", make_case("lstm", (8200, 3, 8, 512), precision="fp32"))


@each_cell
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [[1, 3, 2], [5, 0]])
def test_each_row_is_as_if_run_alone(eager, cell, lengths, reverse):
    inputs = float32(make_case(cell, (len(lengths), 5, 4, 3), None, lengths))
    options = {"reverse": reverse, "precision": "fp32"}
    y, h, *_ = eager.call(f"fused_{cell}", **inputs, **options)
    del inputs["sequence_length"]
    for row, length in enumerate(lengths):
        assert not y[row, length:].any()
        if length == 0:
            np.testing.assert_array_equal(h[row], inputs["initial_h"][row])
            continue
        own = {name: inputs[name][row : row + 1] for name in rnn_cases.STATES[cell]}
        own["x"] = inputs["x"][row : row + 1, :length]
        alone = eager.call(f"fused_{cell}", **{**inputs, **own}, **options)
        assert_close(y[row : row + 1, :length], alone[0], 1e-6)
        assert_close(h[row : row + 1], alone[1], 1e-6)


@each_cell
@pytest.mark.parametrize("length", [-1, 6, 2**40])
def test_a_bad_length_raises_or_gives_nan(eager, cell, length, monkeypatch):
    inputs = {**float32(make_case(cell, (2, 5, 4, 3))), "sequence_length": np.array([length, 4])}
    if eager.device == "gpu":
        y, h, *_ = eager.call(f"fused_{cell}", **inputs)
        assert np.isnan([*y[0].flat, *h[0]]).all()
        assert np.isfinite([*y[1].flat, *h[1]]).all()
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(
        ValueError, match=f"sequence_length must be from 0 to seq_len = 5, but has {length}"
    ):
        eager.call(f"fused_{cell}", **inputs)


@each_cell
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("seq_len", [1, 6])
def test_gates_that_are_exactly_one(eager, cell, dtype, seq_len):
    case = make_case(cell, (3, seq_len, 8, 16))
    case.inputs["bias_ih"][::2] = 40
    TESTS[cell].check(eager, dtype, case)


@each_cell
@each_mode
def test_nan_stays_in_its_row(eager, cell, dtype, precision):
    inputs = {k: x.astype(DTYPES[dtype]) for k, x in make_case(cell, (5, 6, 4, 40)).inputs.items()}
    op = getattr(eager.F, f"fused_{cell}")

    def run():
        seed = np.ones((5, 6, 40), DTYPES[dtype])
        outputs, grads = eager.run(lambda **x: op(**x, precision=precision), inputs, ["x"], [seed])
        return np.concatenate([outputs[0], grads["x"]], -1).astype("float32")

    clean = run()
    inputs["x"].view(f"i{inputs['x'].itemsize}")[2, 1, 0] = -1  # the NaN with every bit set
    spoiled = run()
    assert np.isnan(spoiled[2, 1:]).all()
    np.testing.assert_array_equal(np.delete(spoiled, 2, 0), np.delete(clean, 2, 0))


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"x": np.zeros((2, 5, 6), "float32")},
            ValueError,
            r"weight_ih .* input_size = 6 \(from x\)",
        ),
        (
            {"x": np.zeros((5, 4), "float32")},
            ValueError,
            r"x must be \[batch_size, seq_len, input_",
        ),
        ({"weight_hh": np.zeros((12, 4), "float32")}, ValueError, "weight_hh must be"),
        (
            {"weight_hh": np.zeros((12, 3), "float16")},
            TypeError,
            "weight_hh must be float32 like x",
        ),
        ({"bias_hh": np.zeros(9, "float32")}, ValueError, r"bias_hh must be \[4 \* hidden_size\]"),
        ({"initial_c": np.zeros((1, 2, 3), "float32")}, ValueError, r"initial_c must be \[batch_s"),
        ({"sequence_length": np.zeros(2, "float32")}, TypeError, "sequence_length must be int32"),
        ({"precision": "fp16"}, ValueError, "precision must be 'tf32', 'fp32' or 'bf16', but is"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    with pytest.raises(error, match=f"fused_lstm: {message}"):
        runner.call("fused_lstm", **{**float32(make_case("lstm", (2, 5, 4, 3), ())), **change})


@pytest.mark.runners(modes=["eager"], devices=["gpu"])
def test_the_default_precision_follows_the_frameworks_switch(eager):
    case = make_case("lstm", (4, 5, 256, 256))
    inputs = float32(case)
    exact = rnn.fused_lstm(**widened(inputs))[0][0]
    for allowed in (True, False):
        with eager.tf32(allowed):
            error = np.linalg.norm(eager.call("fused_lstm", **inputs)[0] - exact)
        assert (error > 1e-5 * np.linalg.norm(exact)) == allowed


@pytest.mark.runners(devices=["gpu"])
def test_float64_is_for_the_cpu(eager):
    with pytest.raises(
        eager.kernel_error(TypeError), match="x must be float32, float16 or bfloat16 on the GPU"
    ):
        eager.call("fused_gru", **make_case("gru", (2, 5, 4, 3)).inputs)


@each_cell
@kernels_in_paddle_and_torch
def test_there_is_no_second_derivative(eager, cell):
    inputs = float32(make_case(cell, (2, 5, 3, 3), ()))
    tensors = eager.tensors(inputs, ["x"])
    y = getattr(eager.F, f"fused_{cell}")(**tensors)[0]
    seed = eager.tensor(inputs["x"], requires_grad=True)
    grads = eager.gradients([y], [tensors["x"]], [seed], create_graph=True)
    with pytest.raises((RuntimeError, ValueError), match="has no second derivative"):
        eager.gradients(list(grads), [tensors["x"]], [eager.tensor(inputs["x"])])
