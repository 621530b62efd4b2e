"""Compares a converted model of `transformers` with the original."""

import copy
from inspect import signature

from op_test import assert_close
from transformers_models import small_model, torch

import seqfuse

GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def pair(runner, kind, **changes):
    """A converted model, and the original."""
    theirs = small_model(kind, **changes).to(runner.place)
    return seqfuse.convert(copy.deepcopy(theirs)), theirs


def batch(runner, length=11, padding=None, seed=1):
    tokens = torch.randint(2, 40, (2, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(tokens)
    if padding:
        mask[1, {"left": slice(5), "right": slice(-5, None)}[padding]] = 0
    return {"input_ids": tokens.to(runner.place), "attention_mask": mask.to(runner.place)}


def trained(model, inputs):
    """The logits of the tokens that are no padding, and each parameter's gradient."""
    model.zero_grad()
    logits = model(**inputs).logits[inputs["attention_mask"].bool()]
    logits.float().logsumexp(-1).sum().backward()
    grads = {key: x.grad for key, x in model.named_parameters() if x.grad is not None}
    return {"logits": logits, **grads}


def assert_same(ours, theirs, tolerance=1e-4):
    if not isinstance(theirs, dict):
        ours, theirs = {"result": ours}, {"result": theirs}
    assert ours.keys() == theirs.keys()
    for key in theirs:
        arrays = (each[key].detach().double().cpu().numpy() for each in (ours, theirs))
        assert_close(*arrays, tolerance, key)


def assert_same_generation(ours, theirs, inputs, **options):
    ours, theirs = (
        model.generate(**inputs, max_new_tokens=6, **GREEDY, **options) for model in (ours, theirs)
    )
    assert ours.sequences.equal(theirs.sequences)
    assert_same(torch.stack(ours.logits), torch.stack(theirs.logits))


def converted(model):
    return [name for name, x in model.named_modules() if "seqfuse" in type(x).__module__]


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.names.append(op.name())
        return op(*arguments, **options or {})

    def ours(self):
        return {name.removeprefix("seqfuse::") for name in self.names if "seqfuse" in name}


def continued(model, tokens, cache=None, **options):
    """The logits, and the cache. Older versions give a pure Mamba-2's cache another name."""
    name = "cache_params" if "cache_params" in signature(model.forward).parameters else None
    name = name or ("cache" if model.config.model_type == "mamba2" else "past_key_values")
    output = model(tokens, **{name: cache}, use_cache=True, **options)
    return output.logits, getattr(output, name)
