"""Runs ops through Paddle.

No tensor is cast, filled or added on the GPU, so this also works where Paddle's own GPU kernels
do not, as with 2.6.2 on Hopper.
"""

import contextlib
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import paddle.device.cuda.graphs
import pytest
from paddle import inference
from paddle.distributed.fleet.utils import recompute
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

from seqfuse import _core
from seqfuse._paddle.gpu_check import gpu_problem
from seqfuse.incubate.nn import functional

from .base import BaseRunner, storage_of

IS_PADDLE_2 = paddle.__version__.startswith("2.")


def missing_gpu():
    if not paddle.is_compiled_with_cuda() or paddle.device.cuda.device_count() == 0:
        return "Paddle finds no GPU"
    return None if _core.describe_build() else "SeqFuse was built without nvcc"


def to_paddle(array):
    """Paddle's NumPy form of bfloat16 is uint16."""
    array = np.array(array, order="C")
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array


def from_paddle(array):
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def spec_of(array, name, known_axes):
    """Only the last `known_axes` sizes are told to Paddle."""
    shape = [
        size if axis >= array.ndim - known_axes else -1 for axis, size in enumerate(array.shape)
    ]
    return {"name": f"x_{name}", "shape": shape, "dtype": to_paddle(array).dtype.name}


@contextlib.contextmanager
def static_program():
    paddle.enable_static()
    try:
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            yield program
    finally:
        paddle.disable_static()


@contextlib.contextmanager
def autocast_on_any_device():
    """On the CPU `auto_cast` switches itself off, and so would test nothing."""
    tracer = paddle.base.framework._dygraph_tracer()
    before = tracer._amp_level, tracer._amp_dtype
    tracer._amp_level, tracer._amp_dtype = paddle.base.core.AmpLevel.O1, "bfloat16"
    try:
        yield
    finally:
        tracer._amp_level, tracer._amp_dtype = before


def predict(prefix, arrays, on_gpu=False):
    """Runs a saved model in paddle.inference. `arrays` is by input name."""
    model = next(Path(prefix).parent.glob("*.pdmodel" if IS_PADDLE_2 else "*.json"))
    parameters = Path(f"{prefix}.pdiparams")
    config = inference.Config(str(model), str(parameters) if parameters.exists() else "")
    config.disable_glog_info()
    config.disable_mkldnn()  # which lacks bfloat16 on most processors
    if on_gpu:
        config.enable_use_gpu(16, 0)
    predictor = inference.create_predictor(config)
    place = paddle.CUDAPlace(0) if on_gpu else paddle.CPUPlace()
    names = predictor.get_input_names()
    tensors = [paddle.to_tensor(to_paddle(arrays[name]), place=place) for name in names]
    if not IS_PADDLE_2:
        return [from_paddle(output.numpy()) for output in predictor.run(tensors)]
    for name, tensor in zip(names, tensors, strict=True):
        predictor.get_input_handle(name).share_external_data(tensor)
    predictor.run()
    handles = map(predictor.get_output_handle, predictor.get_output_names())
    return [from_paddle(handle.copy_to_cpu()) for handle in handles]


class Present(paddle.nn.Layer):
    """Takes a list of inputs, and returns only the outputs that exist, as Paddle requires."""

    def __init__(self, function, names):
        super().__init__()
        self.function = function
        self.names = list(names)

    def forward(self, tensors):
        outputs = self.function(**{name: tensors[i] for i, name in enumerate(self.names)})
        return tuple([output for output in outputs if output is not None])


class WithParameter(Present):
    """Paddle 3.0's predictor needs a parameter, so this returns one more output."""

    def __init__(self, function, names):
        super().__init__(function, names)
        self.weight = self.create_parameter([1])

    def forward(self, tensors):
        return (*Present.forward(self, tensors), 2 * self.weight)


def with_gaps(values, model):
    """Puts None back wherever `model` has it."""
    values = iter(values)
    return [None if item is None else next(values) for item in model]


class Runner(BaseRunner):
    host = "paddle"
    F = functional
    has_empty_tensors = not paddle.__version__.startswith(("2.", "3.0."))

    def __init__(self, mode, device):
        super().__init__(mode, device)
        self.place = paddle.set_device(device)
        self.own_kernels_work = device == "cpu" or not gpu_problem()

    @contextlib.contextmanager
    def tf32(self, allowed):
        paddle.base.core.set_cudnn_switch(allowed)
        try:
            yield
        finally:
            paddle.base.core.set_cudnn_switch(True)

    def tensor(self, array, requires_grad=False):
        self._await_gpu()
        if self.mode == "eager" and self.device == "cpu" and not array.flags.c_contiguous:
            memory, shape, strides, offset = storage_of(array)
            flat = paddle.to_tensor(to_paddle(memory))
            tensor = paddle.as_strided(flat, shape, strides, offset * array.itemsize)
        else:
            tensor = paddle.to_tensor(to_paddle(array), place=self.place)
        self._await_gpu()
        tensor.stop_gradient = not requires_grad
        return tensor

    def _await_gpu(self):
        """`to_tensor` copies outside a side stream's order, into memory that may just be freed."""
        if self.device == "gpu":
            paddle.device.synchronize()

    def array(self, tensor):
        assert tensor.place.is_gpu_place() == (self.device == "gpu")
        if self.device == "gpu":
            paddle.device.current_stream().synchronize()  # numpy() does not wait for a side stream
        return from_paddle(tensor.numpy())

    def gradients(self, outputs, sources, output_grads, **options):
        if self.mode == "recompute":  # which does not support paddle.grad
            paddle.autograd.backward(outputs, output_grads)
            return [source.grad for source in sources]
        return paddle.grad(outputs, sources, output_grads, allow_unused=True, **options)

    def run_autocast(self, function, *rest):
        def cast(**tensors):
            with paddle.amp.auto_cast(dtype="bfloat16"), autocast_on_any_device():
                return function(**tensors)

        return self.run_eager(cast, *rest)

    def run_side_stream(self, *arguments):
        with paddle.device.stream_guard(paddle.device.Stream()):
            return self.run_eager(*arguments)

    def run_cuda_graph(self, function, inputs, wrt, output_grads):
        """A kernel on any stream but Paddle's would be missing from the replay."""
        tensors = self.tensors(inputs, wrt)
        seeds = {i: self.tensor(grad) for i, grad in enumerate(output_grads) if grad is not None}
        graph = paddle.device.cuda.graphs.CUDAGraph()
        graph.capture_begin()
        outputs = function(**tensors)
        sources = [tensors[name] for name in wrt]
        grads = wrt and self.gradients([outputs[i] for i in seeds], sources, list(seeds.values()))
        graph.capture_end()
        graph.replay()
        return self.arrays(outputs), dict(zip(wrt, self.arrays(grads), strict=True))

    def run_to_static(self, function, inputs, *rest):
        layer = paddle.jit.to_static(Present(function, inputs), full_graph=True)
        return self._run_by_position(layer, function, inputs, *rest)

    def run_sot(self, function, inputs, *rest):
        OpcodeExecutorCache().clear()  # or it would reuse what it traced for another case
        layer = paddle.jit.to_static(Present(function, inputs), full_graph=False)
        return self._run_by_position(layer, function, inputs, *rest)

    def run_recompute(self, function, inputs, *rest):
        layer = Present(function, inputs)
        return self._run_by_position(
            lambda xs: recompute(lambda *each: layer(each), *xs), function, inputs, *rest
        )

    def _run_by_position(self, callee, function, inputs, *rest):
        model = function(**self.tensors(inputs, ()))
        self._skip_if_paddle_cannot_fill(model, rest[1])

        def call(**tensors):
            outputs = callee(list(tensors.values()))
            return with_gaps([outputs] if paddle.is_tensor(outputs) else outputs, model)

        return self.run_eager(call, inputs, *rest)

    def _skip_if_paddle_cannot_fill(self, outputs, output_grads):
        pairs = zip(outputs, output_grads, strict=False)
        if not self.own_kernels_work and any(y is not None and g is None for y, g in pairs):
            pytest.skip("this Paddle's own GPU kernels cannot zero an unused output's gradient")

    def run_static(self, function, inputs, wrt, output_grads):
        feed = {}

        def data(array, name, **known):
            spec = {**spec_of(array, name, known_axes=1), **known}
            feed[spec["name"]] = to_paddle(array)
            variable = paddle.static.data(**spec)
            variable.stop_gradient = name not in wrt
            return variable

        with static_program() as program:
            variables = {name: data(array, name) for name, array in inputs.items()}
            outputs = function(**variables)
            self._skip_if_paddle_cannot_fill(outputs, output_grads)
            used = [index for index, grad in enumerate(output_grads) if grad is not None]
            grads = wrt and paddle.static.gradients(
                [outputs[index] for index in used],
                [variables[name] for name in wrt],
                [data(output_grads[i], f"seed{i}", shape=outputs[i].shape) for i in used],
            )
            wanted = [*outputs, *grads]
            fetch = [variable for variable in wanted if variable is not None]
            fetched = paddle.static.Executor(self.place).run(program, feed, fetch)
        arrays = with_gaps(map(from_paddle, fetched), wanted)
        return arrays[: len(outputs)], dict(zip(wrt, arrays[len(outputs) :], strict=True))

    def run_inference(self, function, inputs, wrt, output_grads):
        if not self.own_kernels_work:
            pytest.skip("this Paddle's predictor does not start on this GPU")
        if IS_PADDLE_2 and any(array.dtype == ml_dtypes.bfloat16 for array in inputs.values()):
            pytest.skip("Paddle 2.6's predictor cannot return bfloat16")
        model = function(**self.tensors(inputs, ()))
        specs = [spec_of(array, name, known_axes=0) for name, array in inputs.items()]
        layer = paddle.jit.to_static(
            (WithParameter if paddle.__version__.startswith("3.0.") else Present)(function, inputs),
            [[paddle.static.InputSpec(**spec) for spec in specs]],
            full_graph=True,
        )
        with tempfile.TemporaryDirectory() as folder:
            paddle.jit.save(layer, f"{folder}/model")
            arrays = {spec["name"]: x for spec, x in zip(specs, inputs.values(), strict=True)}
            outputs = predict(f"{folder}/model", arrays, self.device == "gpu")
        return with_gaps(outputs, model), None
