"""A Paddle program that one release saved must load in every later one."""

import json

import numpy as np
import runners
from op_test import assert_close
from processes import ROOT, run
from reference import rope

paddle = runners.require_host("paddle")

from codegen.paddle_registrations import registrations  # noqa: E402
from codegen.parse import read_ops  # noqa: E402
from seqfuse.incubate.nn import functional as F  # noqa: E402

DATA = ROOT / "test" / "data"
Q = np.sin(np.arange(96, dtype=np.float32)).reshape(2, 3, 2, 8)

LOAD = """
import json, sys, numpy as np, paddle, seqfuse
seqfuse.install()
paddle.set_device("cpu")
x = np.sin(np.arange(96, dtype=np.float32)).reshape(2, 3, 2, 8)
results = [paddle.jit.load(prefix)(paddle.to_tensor(x)) for prefix in sys.argv[1:]]
print(json.dumps([result.numpy().tolist() for result in results]))
"""


def all_rotary_ops(ops, q, weight, outputs_of=lambda result: result):
    """`ops` is SeqFuse or the reference."""
    options = {"style": "half", "inv_freq": [0.9, 0.1], "scale": 1.5, "offset": 2**20}
    q, k = outputs_of(ops.fused_rope(q, q, k_norm=weight, **options))
    q, _, v = outputs_of(ops.fused_rotary_position_embedding(q, None, k, rotary_emb_base=100))
    qkv = (q + v).reshape([-1, 3, 16])
    return sum(outputs_of(ops.fused_qkv_rope(qkv, 2, 1, style="interleaved", base=50))[1:])


class Rotary(paddle.nn.Layer):
    """The program `model` in test/data/."""

    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter(
            [8], default_initializer=paddle.nn.initializer.Constant(2)
        )

    def forward(self, q):
        return all_rotary_ops(F, q, self.weight)


def lstm_and_gru(x, weights):
    y, h, c, cells = F.fused_lstm(x, weights, weights[:, :2], reverse=True, return_cells=True)
    return [y, h, c, cells, *F.fused_gru(x, weights[:6], weights[:6, :2], time_major=True)]


def rwkv7(x, weights):
    r, last = F.fused_token_shift(x.reshape([-1, 3, 16]), weights[0])
    r, per_head = r.reshape([-1, 3, 2, 8]), weights[:2, :8]
    k, a, b = F.fused_rwkv7_key(x, x * x, per_head, per_head)
    y, state = F.generalized_delta_rule(r, x, k, x, a, b, decay="logit", scale=0.5)
    out = F.fused_rwkv7_output(y, r, k, x, x, per_head, per_head, per_head, eps=0.1)
    token = [each[:, 0] for each in (r, -x * x, k, x, a, b)]
    return [last, out, *F.generalized_delta_rule_step(*token, state, decay="log", scale=2)]


def mamba3(x, weights):
    trap, bias = x[:, :, :, 0].transpose([0, 2, 1]), weights[:2, :8]
    dt, angles = trap * trap, x[:, :, :, :2]
    y, state = F.fused_mamba3_scan(
        x, x, x, -dt, dt, trap, bias, bias, angles, z=x, output_final_state=True
    )
    q, first = x[:, 0], dt[:, :, 0]
    step, state = F.fused_mamba3_step(
        q, q, q, -first, first, first, bias, bias, angles[:, 0], state=state
    )
    return [y, step, *state, *F.bwd_dtrap_ddt(trap, dt, *F.fused_trapezoid_weights(trap, dt))]


def mamba2(x, weights):
    """The first call's dt_limit is the default, which is not finite."""
    dt, A, options = x[:, :, :, 0] * 9, -weights[0, :2].abs(), {"D": weights[:2, :8], "z": x}
    y, state = F.fused_mamba2_scan(x, dt, A, x, x, return_final_states=True, **options)
    first, limit = x[:, 0], (float("-inf"), 0.5)
    return [y, *F.fused_mamba2_step(first, dt[:, 0], A, first, first, state=state, dt_limit=limit)]


def mamba3_mimo(x, weights):
    trap, q = x[:, :, :, 0].transpose([0, 2, 1]), x.unsqueeze(3)
    dt, shared = trap * trap, [weights[:2].reshape([2, 2, 8])] * 5
    norm = {"norm_weight": weights[:2, :8], "norm_eps": 0.1}
    y, state = F.fused_mamba3_mimo_scan(
        q, q, x, -dt, dt, trap, *shared, x[:, :, :, :2], z=x, output_final_state=True, **norm
    )
    q, v, first = q[:, 0], x[:, 0], dt[:, :, 0]
    step, state = F.fused_mamba3_mimo_step(
        q, q, v, -first, first, first, *shared, v[:, :, :2], state=state
    )
    return [y, step, *state]


class Recurrences(paddle.nn.Layer):
    """The program `recurrences` in test/data/."""

    def __init__(self):
        super().__init__()
        values = np.cos(np.arange(128, dtype=np.float32)).reshape(8, 16) / 2
        self.weights = self.create_parameter([8, 16])
        self.weights.set_value(values)

    def forward(self, x):
        results = lstm_and_gru(x.reshape([-1, 3, 16]), self.weights)
        results += rwkv7(x, self.weights) + mamba3(x, self.weights)
        return paddle.concat([result.flatten() for result in results])


class Mambas(Recurrences):
    def forward(self, x):
        results = mamba2(x, self.weights) + mamba3_mimo(x, self.weights)
        return paddle.concat([result.flatten() for result in results])


PROGRAMS = {"model": Rotary, "recurrences": Recurrences, "mambas": Mambas}


def save(folder):
    paddle.set_device("cpu")
    spec = paddle.static.InputSpec([-1, 3, 2, 8])
    for name, layer in PROGRAMS.items():
        paddle.jit.save(paddle.jit.to_static(layer(), [spec], full_graph=True), str(folder / name))


def check_in_a_fresh_process(folder, others):
    """`others` names the programs beside `model`."""
    output, _ = run("-c", LOAD, *(folder / name for name in ("model", *others)))
    rotary, *results = map(np.array, json.loads(output))
    expected = all_rotary_ops(rope, Q.astype(np.float64), np.full(8, 2.0), lambda pair: pair[0])
    assert_close(rotary, expected, 1e-5)
    paddle.set_device("cpu")
    for name, result in zip(others, results, strict=True):
        eager = PROGRAMS[name]()(paddle.to_tensor(Q)).numpy()
        np.testing.assert_allclose(result, eager, rtol=1e-5, atol=1e-6, equal_nan=False)


def test_a_saved_program_loads_in_a_fresh_process(tmp_path):
    save(tmp_path)
    check_in_a_fresh_process(tmp_path, ["recurrences", "mambas"])


def test_a_program_saved_by_version_0_1_loads():
    check_in_a_fresh_process(DATA / f"saved_0.1_paddle{paddle.__version__[0]}", ["recurrences"])


def check_against_the_record(current, name):
    """The file may gain entries, but each stays as it is."""
    recorded = json.loads((DATA / name).read_text())
    new = {key: value for key, value in current.items() if key not in recorded}
    assert not new, f"add these to test/data/{name}: {json.dumps(new, indent=1)}"
    assert current == recorded


def test_the_names_in_saved_programs_never_change():
    ops = read_ops(ROOT / "yaml")
    current = {
        each.name + "_grad" * each.order: f"{' '.join(each.inputs)} -> {' '.join(each.outputs)}"
        for op in ops.values()
        if op.order == 0
        for each in registrations(op, ops)
        if each.op
    }
    check_against_the_record(current, "paddle_ops.json")


def test_the_attributes_in_saved_programs_keep_their_names_types_and_defaults():
    current = {
        f"{op.name}.{attr.name}": f"{attr.type.schema} = {attr.default!r}".removesuffix(" = None")
        for op in read_ops(ROOT / "yaml").values()
        if op.order == 0
        for attr in op.attrs
    }
    check_against_the_record(current, "attributes.json")


def test_no_program_records_an_eager_alias(tmp_path):
    paddle.set_device("cpu")
    Rotary()(paddle.to_tensor(Q))
    save(tmp_path)
    program = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"seqfuse_fused_rope" in program
    assert b"__eager" not in program
