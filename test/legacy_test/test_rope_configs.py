"""`rope_frequencies` on the config.json of every model type in `transformers`.

It gives the frequencies and the scale of the model's own code, or an error that names a key.
"""

import ast
import collections
import copy
import functools
import importlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import runners

torch = runners.require_host("torch")
transformers = pytest.importorskip("transformers")

from seqfuse.torch.functional import rope_frequencies  # noqa: E402

pytestmark = pytest.mark.slow
MODELS = Path(transformers.__file__).parent / "models"
ROTARY_CLASS = re.compile(r"^class \w*Rotary\w*Embedding\(.*?(?=^\S)", re.MULTILINE | re.DOTALL)
STATES_ROTARY = re.compile("rope_parameters|rope_theta|rotary_embedding_base")
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def saved(config):
    return json.loads(config.to_json_string())


@functools.cache
def rotary_classes(folder):
    """Only these classes are run, since importing every model's file would take a minute."""
    sources = "".join(path.read_text() + "\n#" for path in (MODELS / folder).glob("modeling_*.py"))
    scope = {**vars(importlib.import_module("transformers.models.llama.modeling_llama"))}
    classes = []
    for source in ROTARY_CLASS.findall(sources):
        header = "from __future__ import annotations\nimport math\nfrom math import pi\n"
        exec(header + "from collections.abc import Iterable\n" + source, scope)
        classes.append((scope[ast.parse(source).body[0].name], source))
    return classes


def classes_for(config):
    """A few types have no code of their own, and run another's model."""
    folder = type(config).__module__.split(".")[2]
    if not any((MODELS / folder).glob("modeling_*.py")):
        folder = transformers.MODEL_MAPPING[type(config)].__module__.split(".")[2]
    return rotary_classes(folder)


def own_classes(config):
    """The rotary modules that take this config: by annotation, else those for one axis or not."""
    classes = classes_for(config)
    named = [each for each, source in classes if f"config: {type(config).__name__}" in source]
    axial = "axial" in str(getattr(config, "rope_parameters", ""))
    return named or [each for each, source in classes if ("axial" in source) == axial]


def embeddings(config):
    """(head size, inv_freq, scale) for each type of layer, from the model's own module."""
    found = []
    for module_class in own_classes(config)[:1]:
        module = module_class(config)
        for name, buffer in module.named_buffers():
            if name.endswith("inv_freq") and "original" not in name:
                scale = getattr(module, name.replace("inv_freq", "attention_scaling"), 1.0)
                layer = name.removesuffix("_inv_freq")
                is_own = config.is_heterogeneous and layer in config.layer_types
                size = head_size(config.per_layer_config[layer] if is_own else config)
                found.append((size, buffer.numpy(), scale))
    return found


def head_size(config):
    if size := getattr(config, "head_dim", None):
        return size
    heads = getattr(config, "speech_encoder_attention_heads", 0) or config.num_attention_heads
    return config.hidden_size // heads


def verdict(file, config):
    """Returns "right", "error" or the fault. `config` is the part that the file stands for."""
    try:
        rope_frequencies(1024, scaling=file)
    except ValueError as error:
        return "error" if re.search(r"'\w+'|model_type", str(error)) else f"vague: {error}"
    expected = embeddings(config)
    for size, theirs, their_scale in expected:
        if size % 2:
            return "odd head size"  # the defaults of a few types make no working model
        inv_freq, scale = rope_frequencies(size, scaling=file)
        if theirs.shape != inv_freq.shape or not np.allclose(inv_freq, theirs, 1e-5, 0):
            return f"{inv_freq.shape} {inv_freq[:3]} is not {theirs.shape} {theirs[:3]}"
        if scale != pytest.approx(their_scale, rel=1e-6):
            return f"the scale {scale} is not {their_scale}"
    return "right" if expected else "the model has no rotary module"


def parts(config):
    """The config, and all that are nested in it."""
    yield config
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            yield from parts(part)


def is_rotary(config):
    return any(STATES_ROTARY.fullmatch(key) and value for key, value in vars(config).items())


@pytest.fixture(scope="module")
def defaults():
    """The default config of each class that has a rotary embedding, itself or in a part."""
    configs = {}
    for model_type in transformers.CONFIG_MAPPING:
        try:
            config = transformers.CONFIG_MAPPING[model_type]()
        except Exception:  # it has required arguments
            continue
        for part in parts(config):
            if any(map(is_rotary, parts(part))) and (part is config or type(part) not in configs):
                configs[type(part)] = part
    return list(configs.values())


def main_parts(config):
    """The language model, else the model itself, else all its parts."""
    if text := getattr(config, "text_config", None):
        return main_parts(text)
    return [config] if is_rotary(config) else list(filter(is_rotary, parts(config))) or [config]


def sweep(cases, least_right):
    counts, wrong = collections.Counter(), {}
    for file, config in cases:
        mains = main_parts(config)
        if len(mains) > 1:  # a part that is a model of its own stands for its language model
            children = [getattr(config, key, None) for key in config.sub_configs]
            rotary = [each for each in children if each and any(map(is_rotary, parts(each)))]
            mains = [main for each in rotary for main in main_parts(each)]
        verdicts = {verdict(file, main) for main in mains}
        if verdicts in ({"right"}, {"error"}, {"odd head size"}):
            counts.update(verdicts)
        else:
            wrong[type(config).__name__] = verdicts
    print(dict(counts))  # shown by pytest -s
    assert not wrong, "\n".join(map(str, wrong.items()))
    assert counts["right"] >= least_right


def test_every_default_config(defaults):
    sweep([(saved(config), config) for config in defaults], 250)


def rewritten(defaults, rewrite):
    """Each model's own file with other rotary keys, and what `transformers` makes of it."""
    for default in filter(is_rotary, defaults):
        if default.sub_configs.keys() & {"text_config"}:
            continue
        file = saved(default)
        file.setdefault("model_type", type(default).__module__.split(".")[2])  # as its parent's
        parameters = file.pop("rope_parameters", None)
        for key in ("rope_theta", "partial_rotary_factor", "layer_rope_theta", "time_step_limit"):
            file.pop(key, None)  # the last is infinite, which `from_dict` does not decode
        if file.get("head_dim", 0) is None:
            file["head_dim"] = 64
        if parameters and (keys := rewrite(parameters, default)) is not None:
            file |= keys
            try:
                config = type(default).from_dict(copy.deepcopy(file))
                embeddings(config)
            except Exception:  # the model does not take these keys
                continue
            yield file, config


def old_base(config):
    is_neox = config.model_type.startswith("gpt_neox")
    return {"rotary_emb_base" if is_neox else "rope_theta": 3e4}


def for_each_layer(parameters, changes):
    if "rope_type" in parameters:
        return {"rope_parameters": parameters | changes}
    plain = {"rope_type": "default", "partial_rotary_factor": 1.0}
    return {"rope_parameters": {key: each and plain | changes for key, each in parameters.items()}}


def with_partial_factor(share, **scaling):
    changes = {"rope_theta": 3e4, "rope_type": "default", "partial_rotary_factor": share}
    return lambda parameters, config: for_each_layer(parameters, changes | scaling)


def at_the_top(key, value):
    return lambda parameters, config: old_base(config) | {key: value}


def beside_the_parameters(parameters, config):
    def bare(each):
        return each and {key: each[key] for key in each if key != "partial_rotary_factor"}

    flat = "rope_type" in parameters
    parameters = bare(parameters) if flat else {key: bare(x) for key, x in parameters.items()}
    return {"partial_rotary_factor": 0.75, "rope_parameters": parameters}


def only(key):
    return lambda parameters, config: {key: 3e4}


REWRITES = {
    "no keys": (lambda parameters, config: {}, 30),
    "old base": (lambda parameters, config: old_base(config) | {"rope_scaling": None}, 150),
    "old yarn": (lambda parameters, config: old_base(config) | {"rope_scaling": YARN}, 150),
    "new base": (lambda parameters, config: for_each_layer(parameters, {"rope_theta": 3e4}), 170),
    "new linear": (
        lambda parameters, config: for_each_layer(
            parameters, {"rope_theta": 3e4, "rope_type": "linear", "factor": 2.0}
        ),
        170,
    ),
    "partial factor": (with_partial_factor(0.75), 35),
    "partial factor of 1": (with_partial_factor(1.0), 170),
    "scaled partial factor": (with_partial_factor(0.75, rope_type="linear", factor=2.0), 170),
    "partial factor at the top": (at_the_top("partial_rotary_factor", 0.75), 25),
    "partial factor beside the parameters": (beside_the_parameters, 25),
    "rotary_pct": (at_the_top("rotary_pct", 0.75), 2),
    "rope_pct": (at_the_top("rope_pct", 0.75), 0),
    "rotary_dim": (at_the_top("rotary_dim", 6), 1),
    "qk_rope_head_dim": (at_the_top("qk_rope_head_dim", 6), 5),
    "only rope_theta": (only("rope_theta"), 150),
    "only rotary_emb_base": (only("rotary_emb_base"), 2),
    "only rotary_base": (only("rotary_base"), 0),
    "only global_rope_theta": (only("global_rope_theta"), 0),
    "only layer_rope_theta": (only("layer_rope_theta"), 0),
}


@pytest.mark.parametrize("name", REWRITES)
def test_every_model_with_other_keys(defaults, name):
    rewrite, least_right = REWRITES[name]
    sweep(rewritten(defaults, rewrite), least_right)


def nested(defaults, keys, without):
    """Files whose text_config has these keys in place of its rotary ones."""
    for default in defaults:
        file = saved(default)
        if "rope_parameters" in (text := file.get("text_config") or {}):
            gone = ("rope_parameters", "layer_rope_theta", "time_step_limit", *without)
            file["text_config"] = {key: text[key] for key in text if key not in gone} | keys
            try:
                config = type(default).from_dict(copy.deepcopy(file))
                embeddings(config.text_config)
            except Exception:  # the model does not take these keys
                continue
            yield file, config


@pytest.mark.parametrize("without", [(), ("model_type",)], ids=["typed", "untyped"])
@pytest.mark.parametrize(("keys", "least_right"), [({}, 5), ({"rope_theta": 3e4}, 50)])
def test_text_configs_that_omit_their_defaults(defaults, keys, least_right, without):
    sweep(nested(defaults, keys, without), least_right)


@pytest.mark.parametrize("model_type", ["gptj", "codegen", "roformer"])
def test_models_with_tables(model_type):
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    config = transformers.CONFIG_MAPPING[model_type]()
    size = config.hidden_size // config.num_attention_heads
    if model_type == "roformer":
        table = module.RoFormerSinusoidalPositionalEmbedding(2, size).create_weight()
    else:
        table = module.create_sinusoidal_positions(2, config.rotary_dim)
    inv_freq, scale = rope_frequencies(size, scaling=saved(config))
    np.testing.assert_allclose(inv_freq, torch.atan2(*table[1].chunk(2)), rtol=1e-5)
    assert scale == 1


LONGROPE = {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [1.0, 2.0, 4.0, 8.0]}
LENGTHS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 512}


@pytest.mark.parametrize("seq_len", [10, 5000])
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 40000}),
        ("minimax_m2", {"rotary_dim": 4, "rope_theta": 5e6}),
        ("phi3", {"rope_scaling": {"type": "longrope", **LONGROPE}, **LENGTHS}),
        ("phi3", {"rope_scaling": {"type": "yarn", **LONGROPE}, **LENGTHS}),
        (
            "hunyuan_v1_dense",
            {"rope_theta": 1e4, "rope_scaling": {"type": "dynamic", "alpha": 1e3, "factor": 1.0}},
        ),
        ("deepseek_v3", {"qk_rope_head_dim": 4, "head_dim": 4, "rope_scaling": YARN}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}, **LENGTHS}),
    ],
)
def test_keys_of_published_checkpoints(model_type, keys, seq_len):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    file = {"model_type": model_type, **sizes, **keys}
    config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(file))
    module = own_classes(config)[0](config)
    module(torch.ones(1), torch.arange(seq_len)[None])
    inv_freq, scale = rope_frequencies(8, scaling=file, seq_len=seq_len)
    np.testing.assert_allclose(inv_freq, module.inv_freq, rtol=1e-5)
    assert scale == pytest.approx(module.attention_scaling, rel=1e-6)


@pytest.mark.parametrize("seq_len", [10, 5000])
def test_the_scale_of_phimoe(seq_len):
    scaling = {"type": "longrope", **LONGROPE, "short_mscale": 1.1, "long_mscale": 1.3}
    scaling["original_max_position_embeddings"] = 512
    file = {"hidden_size": 16, "num_attention_heads": 2, "rope_theta": 1e4, "rope_scaling": scaling}
    config = transformers.PhimoeConfig.from_dict(copy.deepcopy(file))
    cos, _ = own_classes(config)[0](config)(torch.ones(1), torch.arange(seq_len)[None])
    _, scale = rope_frequencies(8, scaling=saved(config), seq_len=seq_len)
    assert scale == pytest.approx(cos[0, 0, 0].item(), rel=1e-6)
