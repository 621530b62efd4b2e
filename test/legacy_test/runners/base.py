"""What the runners of all hosts share."""

import numpy as np
import pytest


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def storage_of(array):
    """The flat memory behind a view, and the view's shape, strides and offset in elements."""
    owner = array if array.base is None else array.base
    if array.size == 0 or not isinstance(owner, np.ndarray) or not owner.flags.c_contiguous:
        owner = array = np.array(array, order="C")
    strides = [stride // array.itemsize for stride in array.strides]
    offset = (array.ctypes.data - owner.ctypes.data) // array.itemsize
    return owner.reshape(-1), list(array.shape), strides, offset


class BaseRunner:
    """A host's runner adds `F`, `tensor`, `array`, `gradients` and a `run_<mode>` for each mode."""

    host = None
    has_empty_tensors = True
    own_kernels_work = True

    updated = ()  # the inputs that the function may change

    def __init__(self, mode, device):
        self.mode = mode
        self.device = device

    def kernel_error(self, kind):
        """What a call raises when its kernel finds a fault of this kind."""
        return kind

    @property
    def random_stride(self):
        """A slow runner takes only every n-th seed of the property tests."""
        return (8 if self.host == "jax" else 1) * (3 if self.mode == "fallback" else 1)

    def run(self, function, inputs, wrt=(), output_grads=()):
        """Returns the outputs of `function(**tensors)`, and the gradients by input name.

        An output whose gradient is None is left out of the backward pass. A mode without a
        backward pass returns None for the gradients.
        """
        return getattr(self, f"run_{self.mode}")(function, inputs, list(wrt), output_grads)

    def run_fallback(self, *arguments):
        """The fixture forces it."""
        return self.run_eager(*arguments)

    def run_in_place(self, function, inputs, updated):
        """The outputs of a function that changes these inputs, and returns them after its first."""
        if self.mode == "recompute":
            pytest.skip("an update in place has no backward pass")
        self.updated = updated
        try:
            return self.run(function, {name: x.copy() for name, x in inputs.items()})[0]
        finally:
            self.updated = ()

    def call(self, op, *arguments, **keywords):
        """The outputs of one call, in which every NumPy array becomes a tensor."""
        inputs = {
            str(key): value
            for key, value in (*enumerate(arguments), *keywords.items())
            if isinstance(value, np.ndarray)
        }

        def function(**tensors):
            outputs = getattr(self.F, op)(
                *[tensors.get(str(index), value) for index, value in enumerate(arguments)],
                **{key: tensors.get(key, value) for key, value in keywords.items()},
            )
            return as_tuple(outputs)

        return self.run(function, inputs)[0]

    def tensors(self, inputs, wrt):
        return {name: self.tensor(array, name in wrt) for name, array in inputs.items()}

    def arrays(self, tensors):
        return [None if tensor is None else self.array(tensor) for tensor in tensors]

    def run_eager(self, function, inputs, wrt, output_grads):
        tensors = self.tensors(inputs, wrt)
        outputs = function(**tensors)
        used = [(y, g) for y, g in zip(outputs, output_grads, strict=False) if g is not None]
        grads = []
        if wrt:
            sources = [tensors[name] for name in wrt]
            seeds = [self.tensor(g) for _, g in used]
            grads = self.gradients([y for y, _ in used], sources, seeds)
            for seed, (_, array) in zip(seeds, used, strict=True):
                assert self.array(seed).tobytes() == array.tobytes(), "a gradient was overwritten"
        expected = {**inputs, **dict(zip(self.updated, self.arrays(outputs[1:]), strict=False))}
        for name, array in expected.items():
            assert self.array(tensors[name]).tobytes() == array.tobytes(), f"{name} is wrong now"
        return self.arrays(outputs), dict(zip(wrt, self.arrays(grads), strict=True))
