"""The op test harness, in the manner of Paddle's OpTest.

A test class names an op, its NumPy reference and its cases:

    class TestFusedScale(OpTest):
        op = "fused_scale"
        reference = staticmethod(reference.fused_scale)
        cases = {"plain": Case({"x": normal(2, 3)}, {"factor": 2.0})}

        @staticmethod
        def random_case(random):
            x = normal(*random.integers(0, 9, 2), random=random)
            return Case({"x": x}, {"factor": random.normal()}, layout=scattered(random))

Each case then runs in every host, mode, device and dtype, and its outputs and gradients are
compared with the reference's. The reference takes the op's arguments, with float64 arrays for its
tensors. It returns the outputs, and a function from their gradients to the inputs' by name.
"""

from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
import pytest
from runners import FURTHER_MODES
from runners.base import as_tuple

DTYPES = {
    "float32": np.float32,
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
    "float64": np.float64,
}
GPU_DTYPES = ("float32", "bfloat16", "float16")  # of all ops but the rotary ones
# The relative L2 error against the reference on the rounded inputs.
TOLERANCES = {"float64": 1e-9, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
ROW_SLACK = 4  # how many times the tolerance one row may reach

_random = np.random.default_rng(0)


def normal(*shape, random=_random):
    return random.standard_normal(shape)


def is_floating(array):
    return array.dtype.kind not in "iub"


@dataclass
class Case:
    inputs: dict  # the tensors, as NumPy arrays; floating ones are rounded to the tested dtype
    attrs: dict = field(default_factory=dict)  # all other arguments
    dtypes: dict = field(default_factory=dict)  # inputs with a dtype of their own, or "state"
    unused: tuple = ()  # the indices of outputs that get no gradient
    wrt: slice = field(default_factory=lambda: slice(None))  # of the differentiable inputs
    layout: object = None  # a function that moves each input and gradient into a strided view


def scattered(random):
    """A layout that picks an axis order, gaps and a misalignment. The gaps hold NaN."""

    def layout(array):
        if array.ndim == 0:
            return array
        order = random.permutation(array.ndim) if random.random() < 0.3 else np.arange(array.ndim)
        moved = array.transpose(order)
        starts = random.choice([0, 0, 0, 1, 8], array.ndim)
        steps = random.choice([1, 1, 1, 1, 2], array.ndim)
        room = starts + steps * moved.shape
        memory = np.full(room, np.nan if is_floating(array) else -(2**30)).astype(array.dtype)
        view = memory[tuple(map(slice, starts, room, steps))]
        view[...] = moved
        return view.transpose(np.argsort(order))

    return layout


def random_bounds(random, seq_len):
    """A `cu_seqlens`, perhaps with empty sequences."""
    inner = np.sort(random.integers(0, seq_len + 1, random.integers(4)))
    return np.array([0, *inner, seq_len], random.choice(["int32", "int64"]))


def random_mask(random, batch_size, seq_len):
    """A mask of bools or numbers, or more often None."""
    if random.random() >= 0.3:
        return None
    mask = random.random((batch_size, seq_len)) < 0.7
    return mask.astype(random.choice(["bool", "int64", "float64"]))


def assert_close(actual, expected, tolerance, name="result"):
    """Bounds the relative L2 error of the whole array, and of each row along the last axis."""
    assert actual.shape == expected.shape, f"{name} has the wrong shape"
    if expected.size == 0:
        return
    actual, expected = (np.atleast_2d(x).astype(np.float64) for x in (actual, expected))
    errors = np.nan_to_num(np.abs(actual - expected), nan=1e150, posinf=1e150)
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    detail = f"the worst element is {worst}: {actual[worst]} instead of {expected[worst]}"
    size = np.linalg.norm(expected)
    error = np.linalg.norm(errors)
    assert error <= tolerance * size, f"{name} is off by {error / (size or 1):.2e}; {detail}"
    row_sizes = np.linalg.norm(expected, axis=-1)
    limits = ROW_SLACK * tolerance * np.maximum(row_sizes, size / np.sqrt(row_sizes.size))
    assert (np.linalg.norm(errors, axis=-1) <= limits).all(), f"a row of {name} is off; {detail}"


def widened(arrays):
    return {name: x.astype(np.float64) if is_floating(x) else x for name, x in arrays.items()}


class OpTest:
    op = None
    reference = None
    cases = None  # by name
    random_case = None  # draws a Case from a NumPy generator, for the property test
    random_count = 60
    gpu_dtypes = tuple(DTYPES)
    autocasts = ()  # the inputs that autocast turns from float32 into bfloat16
    states = ()  # the inputs' names and outputs' indices that are float32, or with it float64

    def __init_subclass__(cls):
        if not cls.op:  # a base of several ops' tests
            cls.__test__ = False
            return
        cls.__test__ = True
        by_case = pytest.mark.parametrize("case", cls.cases.values(), ids=cls.cases)

        @by_case
        @pytest.mark.parametrize("dtype", DTYPES)
        def test_case(self, runner, dtype, case):
            self.check(runner, dtype, case)

        @by_case
        def test_reference_gradients(self, case):
            self.check_reference(case)

        cls.test_case, cls.test_reference_gradients = test_case, test_reference_gradients

    def has_empty_tensor(self, case):
        return not all(array.size for array in case.inputs.values())

    @pytest.mark.runners(modes=["eager", "fallback"])
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_random_cases(self, eager, dtype):
        for seed in range(0, self.random_count, eager.random_stride):
            case = self.random_case(np.random.default_rng([seed, list(DTYPES).index(dtype)]))
            if eager.has_empty_tensors or not self.has_empty_tensor(case):
                shapes = {name: array.shape for name, array in case.inputs.items()}
                self.check(eager, dtype, case, f"seed {seed}, {shapes}, {case.attrs}: ")

    @pytest.mark.runners(
        hosts=["jax", "keras"], modes=[*FURTHER_MODES["jax"], *FURTHER_MODES["keras"]]
    )
    def test_transforms_and_models(self, runner):
        for name, case in self.cases.items():
            self.check(
                runner, "bfloat16" if runner.device == "gpu" else "float32", case, f"{name}: "
            )

    def test_frozen_inputs(self, runner):
        for case in self.cases.values():
            self.check(runner, "float32", replace(case, unused=(), wrt=slice(-1, None)))

    @pytest.mark.parametrize("dtype", GPU_DTYPES)
    def test_results_repeat_bit_for_bit(self, eager, dtype):
        """Every eager run also checks that the inputs and the outputs' gradients are unchanged."""
        for case in self.cases.values():
            first, second = (self.check(eager, dtype, case) for _ in range(2))
            assert [x.tobytes() for x in first] == [x.tobytes() for x in second]

    def tolerance(self, runner, case, dtype):
        return TOLERANCES[dtype]

    def call(self, F, **arguments):
        """The op's outputs as a flat tuple."""
        return as_tuple(getattr(F, self.op)(**arguments))

    def dtype_of(self, key, case, dtype, before_autocast=None):
        own = "state" if key in self.states else case.dtypes.get(key, dtype)
        return own if own != "state" else "float64" if dtype == "float64" else "float32"

    def rounded(self, case, dtype):
        return {
            name: x.astype(DTYPES[self.dtype_of(name, case, dtype)]) if is_floating(x) else x
            for name, x in case.inputs.items()
        }

    def check(self, runner, dtype, case, context=""):
        """Compares the outputs and gradients with the reference's, and returns them."""
        if runner.device == "gpu" and dtype not in self.gpu_dtypes:
            pytest.skip(f"{self.op} has no {dtype} on the GPU")
        layout = case.layout or np.asarray
        inputs = {name: layout(x) for name, x in self.rounded(case, dtype).items()}
        casts = dtype if runner.mode == "autocast" and dtype != "float64" else None
        if casts == "float32" and self.autocasts:
            if not runner.own_kernels_work:
                pytest.skip("this Paddle's own GPU kernels cannot cast")
            dtype = "bfloat16"
            for name in set(self.autocasts) & set(inputs):  # Paddle 2.6's cast would truncate
                inputs[name] = inputs[name].astype(DTYPES[dtype]).astype(np.float32)
        expected, backward = self.reference(**widened(inputs), **case.attrs)
        seeds = [
            None
            if seed is None
            else layout(seed.astype(DTYPES[self.dtype_of(index, case, dtype, casts)]))
            for index, seed in enumerate(_seeds(expected, case))
        ]
        expected_grads = backward(*_dense(seeds, expected))

        call, F, attrs = self.call, runner.F, case.attrs
        outputs, grads = runner.run(
            lambda **tensors: call(F, **tensors, **attrs),
            inputs,
            list(expected_grads)[case.wrt],
            seeds,
        )

        results = []

        def compare(name, actual, wanted, own):
            assert actual is not None, f"{context}{name} is missing"
            assert actual.dtype == DTYPES[own], f"{context}{name} is {actual.dtype}"
            tolerance = max(self.tolerance(runner, case, each) for each in (dtype, own))
            assert_close(actual, wanted, tolerance, context + name)
            results.append(actual)

        for index, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
            if wanted is None:
                assert actual is None, f"{context}output {index} should be None"
            else:
                compare(f"output {index}", actual, wanted, self.dtype_of(index, case, dtype, casts))
        for name, actual in (grads or {}).items():
            if actual is not None or expected_grads[name].any():  # None stands for zeros
                compare(f"{name}'s gradient", actual, expected_grads[name], inputs[name].dtype.name)
        return results

    def check_reference(self, case):
        """Compares the reference's gradients with central differences in random directions."""
        inputs = widened(case.inputs)
        outputs, backward = self.reference(**inputs, **case.attrs)
        seeds = _dense(_seeds(outputs, case), outputs)

        def loss(name, shift):
            moved = self.reference(**{**inputs, name: inputs[name] + shift}, **case.attrs)[0]
            return sum(np.vdot(y, g) for y, g in zip(moved, seeds, strict=True) if y is not None)

        random = np.random.default_rng(2)
        for name, grad in backward(*seeds).items():
            step = 1e-6 * random.standard_normal(grad.shape)
            measured = (loss(name, step) - loss(name, -step)) / 2
            assert abs(np.vdot(grad, step) - measured) <= 1e-11 * (1 + np.linalg.norm(grad)), name


def _seeds(outputs, case):
    random = np.random.default_rng(1)
    return [
        None if y is None or index in case.unused else random.standard_normal(y.shape)
        for index, y in enumerate(outputs)
    ]


def _dense(seeds, outputs):
    """The gradients in float64, with zeros for the outputs that exist and get none."""
    return [
        None if y is None else np.zeros(y.shape) if seed is None else seed.astype(np.float64)
        for seed, y in zip(seeds, outputs, strict=True)
    ]
