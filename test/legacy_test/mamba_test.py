"""The tests that the scans of Mamba-2 and Mamba-3 have in common, and those of their steps."""

from dataclasses import replace

import numpy as np
import pytest
from op_test import DTYPES, GPU_DTYPES, TOLERANCES, OpTest, assert_close, widened

each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)
each_half = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
in_torch = pytest.mark.runners(hosts=["torch"])
torch_kernels = pytest.mark.runners(hosts=["torch"], modes=["eager"])
on_the_gpu = pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["gpu"])


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


class MambaTest(OpTest):
    random_count = 40
    gpu_dtypes = GPU_DTYPES
    make_case = None  # takes (batch_size, seq_len, heads, value_dim, key_dim), states and groups
    cut = None  # takes the inputs and some steps
    tokens = ()  # the inputs that have a seq_len, of which the first is like y
    state = ()  # the inputs that make up the state
    matrix = None  # the one of those that has value_dim and key_dim
    final = None  # the scan's option that returns the state

    def run(self, runner, case, dtype, seeds=()):
        """The outputs, and with `seeds` the gradients too."""
        inputs = self.rounded(case, dtype)
        wrt = [name for name in inputs if name not in ("mask", "cu_seqlens") and len(seeds)]
        return runner.run(lambda **x: self.call(runner.F, **x, **case.attrs), inputs, wrt, seeds)

    @pytest.mark.runners(devices=["gpu"])
    def test_the_gpu_has_no_float64(self, eager):
        message = f"{self.tokens[0]} must be float32, float16 or bfloat16 on the GPU"
        with pytest.raises(eager.kernel_error(TypeError), match=message):
            self.run(eager, self.make_case((1, 1, 1, 4, 4), True), "float64")


def padding(seq_len):
    """A mask with padding on the left, on the right, in holes, over a chunk, and everywhere."""
    t = np.arange(seq_len)
    return np.array([t >= 67, t < 30, t % 3 == 1, (t < 5) | (t >= seq_len - 2), t < 0])


class ScanTest(MambaTest):
    chunked_fallback = False  # whose chunks, and so whose roundings, depend on seq_len

    def with_states(self, shape, **options):
        return self.make_case(shape, True, **{self.final: True}, **options)

    def without_forgetting(self, case):
        """Gives every token a log decay of -1e-5."""
        raise NotImplementedError

    def give_a_large_state(self, case):
        """Makes the initial state about 1e5, and the queries small."""
        raise NotImplementedError

    @pytest.fixture
    def chunked(self, monkeypatch):
        """A scan on the GPU raises unless it takes the chunked kernels."""
        monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")

    @in_torch
    @pytest.mark.thorough(mode="fallback")
    def test_the_rounding_of_a_decay_near_one_does_not_compound(self, eager, chunked):
        case = self.with_states((1, 8192, 4, 8, 16))
        self.without_forgetting(case)
        self.check(eager, "float32", case)

    @each_dtype
    @on_the_gpu
    @pytest.mark.parametrize(
        "shape",
        [(1, 4099, 2, 64, 128), (1, 1000, 2, 64, 256), (2, 20, 1, 530, 600), (1, 70, 2, 256, 32)],
        ids=str,
    )
    def test_long_sequences_and_large_heads(self, eager, shape, dtype):
        self.check(eager, dtype, self.with_states(shape))

    @each_dtype
    @on_the_gpu
    @pytest.mark.parametrize(("key_dim", "shared_kib"), [(128, "99"), (128, "163"), (200, "163")])
    def test_the_chunks_fit_less_shared_memory(
        self, eager, key_dim, shared_kib, dtype, chunked, monkeypatch
    ):
        monkeypatch.setenv("SEQFUSE_SHARED_KIB", shared_kib)
        self.check(eager, dtype, self.with_states((1, 270, 4, 64, key_dim)))

    @each_dtype
    @on_the_gpu
    def test_a_large_group_is_split_among_blocks(self, eager, dtype, chunked):
        self.check(eager, dtype, self.with_states((1, 70, 18, 16, 72), groups=2))

    @pytest.mark.runners(hosts=["torch"], devices=["gpu"])
    @pytest.mark.parametrize(("dtype", "key_dim"), [("float16", 16), ("bfloat16", 136)])
    def test_the_backward_pass_takes_a_batch_in_halves(self, eager, dtype, key_dim, chunked):
        """On 132 multiprocessors."""
        self.check(eager, dtype, self.with_states((3, 70, 48, 8, key_dim), groups=2))

    @each_dtype
    @torch_kernels
    @pytest.mark.parametrize("bad", [np.nan, np.inf], ids=str)
    def test_a_value_that_is_not_finite_spares_the_earlier_tokens(self, eager, bad, dtype, chunked):
        case = self.with_states((1, 100, 1, 16, 16))
        (clean, *_), _ = self.run(eager, case, dtype)
        for name in self.tokens:
            inputs = case.inputs | {name: case.inputs[name].copy()}
            self.cut(inputs, slice(90, 91))[name].flat[0] = bad
            (y, *_), _ = self.run(eager, replace(case, inputs=inputs), dtype)
            assert y[:, :90].tobytes() == clean[:, :90].tobytes(), name
            if np.isnan(bad):  # a tanh or a sigmoid makes an infinity finite
                assert np.isnan(y[:, 90]).any(), name

    @on_the_gpu
    @pytest.mark.parametrize("key_dim", [64, 256])
    def test_a_large_state_beside_float16_tokens(self, eager, key_dim, chunked):
        """The state is beyond float16's range, and y is not."""
        case = self.with_states((1, 140, 2, 64, key_dim))
        self.give_a_large_state(case)
        rounded = self.rounded(case, "float16")
        expected, backward = self.reference(**widened(rounded), **case.attrs)
        # Only so small a gradient of y keeps that of the queries within the range too.
        seed = (rounded[self.tokens[0]] / 256).astype("float16")
        seeds = [seed, *(np.zeros(x.shape, "float32") for x in expected[1:])]
        outputs, grads = self.run(eager, case, "float16", seeds)
        assert np.abs(outputs[1 + self.state.index(self.matrix)]).max() > 1e5
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_close(actual, wanted, TOLERANCES["float16"])
        wanted_grads = backward(*(x.astype(np.float64) for x in seeds))
        for name in self.tokens:
            assert_close(grads[name], wanted_grads[name], TOLERANCES["float16"], name)

    @each_dtype
    def test_a_packed_batch_equals_its_sequences_alone(self, eager, dtype):
        bounds = [0, 17, 17, 145, 212]
        case = self.with_states((1, 212, 2, 64, 64), cu_seqlens=bounds)
        rounded = self.rounded(case, dtype)
        seeds = [rounded[name] for name in (self.tokens[0], *self.state)]
        (y, *state), grads = self.run(eager, case, dtype, seeds)
        tolerance = TOLERANCES[dtype] if eager.mode == "fallback" and self.chunked_fallback else 0
        for row in (0, 2, 3):
            steps, rows = np.s_[bounds[row] : bounds[row + 1]], np.s_[row : row + 1]

            def part(tensors, steps=steps, rows=rows):
                own = self.cut({n: x for n, x in tensors.items() if n != "cu_seqlens"}, steps)
                return {name: x[rows] if name in self.state else x for name, x in own.items()}

            alone = replace(case, inputs=part(case.inputs))
            own_seeds = [seeds[0][:, steps], *(seed[rows] for seed in seeds[1:])]
            outputs, own_grads = self.run(eager, alone, dtype, own_seeds)
            for whole, own in zip([y[:, steps], *(x[rows] for x in state)], outputs, strict=True):
                assert_close(whole, own, tolerance)
            for name in (*self.tokens, *self.state):
                assert_close(part(grads)[name], own_grads[name], tolerance, name)

    @each_dtype
    @pytest.mark.parametrize(
        ("seq_len", "bounds"),
        [(3, [0, 1, 6]), (3, [1, 2, 3]), (3, [0, -(2**40), 3]), (70, [0, 80, 70])],
        ids=str,
    )
    def test_bad_bounds_raise_or_give_nan(self, eager, seq_len, bounds, dtype, monkeypatch):
        case = self.with_states((1, seq_len, 1, 64, 64), cu_seqlens=bounds)
        if eager.device == "gpu":
            seed = case.inputs[self.tokens[0]].astype(DTYPES[dtype])
            outputs, grads = self.run(eager, case, dtype, [seed])
            assert all(np.isnan(y).all() for y in outputs)
            for name in grads.keys() - {"d", "D"}:  # which need not depend on a bound
                assert np.isnan(grads[name]).all(), name
            monkeypatch.setenv("SEQFUSE_CHECK", "1")
        with pytest.raises(ValueError, match=f"{self.op}: cu_seqlens must"):
            self.run(eager, case, dtype)

    @each_dtype
    @torch_kernels
    @pytest.mark.parametrize("states", [False, True], ids=["fresh", "states"])
    @pytest.mark.parametrize("packed", [False, True], ids=["batch", "packed"])
    def test_masks(self, eager, packed, states, dtype):
        mask, bounds = padding(135), None
        if packed:  # some sequences start or end in padding, and the last has nothing else
            mask, bounds = mask.reshape(1, -1), [0, 100, 200, 200, 300, 450, 540, 675]
        case = self.make_case(
            (*mask.shape, 2, 16, 32), states, mask=mask, cu_seqlens=bounds, **{self.final: True}
        )
        self.check(eager, dtype, case)

    def test_masked_tokens_might_as_well_be_absent(self, eager):
        mask = np.array([[0, 0, 1, 0, 1, 1, 0, 0, 1, 0], [0] * 10])
        case = self.with_states((2, 10, 2, 8, 16), mask=mask)
        inputs, kept = self.rounded(case, "float32"), mask[0] == 1
        seeds = [inputs[name] for name in (self.tokens[0], *self.state)]  # NaN where it is masked
        (y, *state), grads = self.run(eager, case, "float32", seeds)
        short = replace(case, inputs=self.cut(inputs, kept))
        (own_y, *own_state), own_grads = self.run(
            eager, short, "float32", [seeds[0][:, kept], *seeds[1:]]
        )
        for actual, expected in zip([y[:, kept], *state], [own_y, *own_state], strict=True):
            assert_close(actual, expected, TOLERANCES["float32"])
        for name, grad in self.cut(grads, kept).items():
            assert_close(grad, own_grads[name], TOLERANCES["float32"], name)
        assert not y[mask == 0].any()
        for name in self.tokens:
            assert not self.cut(grads, ~kept)[name].any()
            assert not grads[name][1].any()
        for name, part in zip(self.state, state, strict=True):
            assert_close(part[1], inputs[name][1], TOLERANCES["float32"], name)


class StepTest(MambaTest):
    def scan(self, F, **arguments):
        """The scan's y and the parts of its final state."""
        raise NotImplementedError

    @each_dtype
    @in_torch
    @pytest.mark.thorough(mode="fallback")
    def test_prefill_and_steps_equal_one_call_for_every_split(self, eager, dtype):
        case = self.make_case((2, 67, 1, 16, 32))
        inputs = eager.tensors(self.rounded(case, dtype), ())
        y, *final = eager.arrays(self.scan(eager.F, **inputs, **case.attrs))
        tokens = [self.cut(inputs, slice(t, t + 1)) | case.attrs for t in range(67)]
        for split in range(68):
            start, *state = self.scan(eager.F, **self.cut(inputs, slice(split)), **case.attrs)
            parts = [start]
            for token in tokens[split:]:
                named = dict(zip(self.state, state, strict=True))
                part, *state = self.call(eager.F, **token, **named)
                parts.append(part)
            assert_close(np.concatenate(eager.arrays(parts), 1), y, TOLERANCES[dtype])
            for actual, expected in zip(eager.arrays(state), final, strict=True):
                assert_close(actual, expected, TOLERANCES[dtype])

    def pool_case(self, dtype, indices, dims=(24, 64), **options):
        """Its pools have 5 rows, and its inputs are rounded."""
        case = self.make_case((5, 1, 2, *dims), True, **options)
        inputs = self.cut(self.rounded(case, dtype), 0)
        inputs |= {name: inputs[name][: len(indices)] for name in self.tokens}
        return replace(case, inputs={**inputs, "state_indices": np.array(indices)})

    def run_on_pools(self, runner, case):
        call, F, attrs = self.call, runner.F, case.attrs
        return runner.run_in_place(lambda **x: call(F, **x, **attrs), case.inputs, self.state)

    def stepped(self, case, **changes):
        """y and the pools after a step."""
        inputs = widened(case.inputs | changes)
        indices = inputs.pop("state_indices")
        used = (indices >= 0) & (indices < 5)
        own = {name: inputs[name][used] for name in self.tokens}
        own |= {name: inputs[name][indices[used]] for name in self.state}
        y = np.zeros(inputs[self.tokens[0]].shape)
        (y[used], *state), _ = self.reference(**inputs | own, **case.attrs)
        for name, part in zip(self.state, state, strict=True):
            inputs[name][indices[used]] = part
        return y, *(inputs[name] for name in self.state)

    def check_pools(self, runner, dtype, dims, **options):
        case = self.pool_case(dtype, [3, -1, 0, -1], dims, **options)
        for name in self.tokens:
            case.inputs[name][1] = np.nan
        y, *pools = self.run_on_pools(runner, case)
        expected_y, *expected_pools = self.stepped(case)
        assert_close(y, expected_y, TOLERANCES["bfloat16" if runner.mode == "autocast" else dtype])
        assert not y[[1, 3]].any()
        for name, pool, expected in zip(self.state, pools, expected_pools, strict=True):
            assert_close(pool, expected, 1e-2 if runner.mode == "autocast" else 1e-5, name)
            np.testing.assert_array_equal(pool[[1, 2, 4]], case.inputs[name][[1, 2, 4]])

    @pytest.mark.parametrize(
        ("key_dim", "dtype"), [(64, "bfloat16"), (128, "float32"), (7, "float16")]
    )
    def test_a_pool_is_updated_in_place(self, runner, key_dim, dtype):
        if runner.mode == "autocast" and dtype == "float32" and not runner.own_kernels_work:
            pytest.skip("this Paddle's own GPU kernels cannot cast")
        self.check_pools(runner, dtype, (24, key_dim))

    @pytest.mark.parametrize("key_dim", [64, 7])
    @pytest.mark.parametrize("index", [5, -2, 2**40])
    def test_a_bad_index_raises_or_gives_nan(self, eager, index, key_dim, monkeypatch):
        case = self.pool_case("float32", [index, 2], (24, key_dim))
        if eager.device == "gpu":
            y, *pools = self.run_on_pools(eager, case)
            assert np.isnan(y[0]).all()
            for pool, expected in zip(pools, self.stepped(case)[1:], strict=True):
                assert_close(pool, expected, 1e-5)
            monkeypatch.setenv("SEQFUSE_CHECK", "1")
        tensors = eager.tensors(case.inputs, ())
        with pytest.raises(
            eager.kernel_error(ValueError),
            match=f"{self.op}: state_indices must be -1, or .* but has {index}",
        ):
            eager.array(self.call(eager.F, **tensors, **case.attrs)[0])
        for name in self.state:
            np.testing.assert_array_equal(eager.array(tensors[name]), case.inputs[name])

    @pytest.mark.parametrize("key_dim", [64, 7])
    def test_a_repeated_row_raises_or_gives_nan_and_stays_as_it_was(self, eager, key_dim):
        case = self.pool_case("float32", [1, 2, -1, 1], (24, key_dim))
        if eager.device == "cpu":
            message = f"{self.op}: state_indices must not repeat a row, but has 1 twice"
            with pytest.raises(ValueError, match=message):
                self.run_on_pools(eager, case)
            return
        y, *pools = self.run_on_pools(eager, case)
        expected_y, *expected_pools = self.stepped(case, state_indices=np.array([-1, 2, -1, -1]))
        assert np.isnan(y[[0, 3]]).all()
        assert_close(y[1:3], expected_y[1:3], 1e-5)
        for pool, expected in zip(pools, expected_pools, strict=True):
            assert_close(pool, expected, 1e-5)

    @torch_kernels
    def test_one_layer_of_a_pool_is_updated(self, eager):
        case = self.pool_case("float32", [1, 2])
        layers = {name: eager.tensor(np.stack([case.inputs[name]] * 2, 1)) for name in self.state}
        second = {name: x[:, 1] for name, x in layers.items()}
        self.call(eager.F, **eager.tensors(case.inputs, ()) | second, **case.attrs)
        for name, after in zip(self.state, self.stepped(case)[1:], strict=True):
            assert_close(eager.array(layers[name]), np.stack([case.inputs[name], after], 1), 1e-5)
