"""The generator's errors, and that it handles an op unlike the ones in yaml/."""

import ast

import pytest

from codegen.__main__ import generate, write
from codegen.entry import YamlError
from codegen.paddle_registrations import registrations
from codegen.parse import read_ops

FORWARD = """
- op : fused_scale
  args : (Tensor x, Tensor bias, double factor = 2, str note = "a, b", int64_t[] axes = {0, 1})
  output : Tensor(out), Tensor(saved)
  optional : bias
  intermediate : saved
  infer_meta :
    func : FusedScaleInferMeta
  kernel :
    func : fused_scale
    data_type : x
  backward : fused_scale_grad
  sharding :
    rows :
      0 : x, out, saved
  doc : Scale x.
"""
BACKWARD = """
- backward_op : fused_scale_grad
  forward : fused_scale
  args : (Tensor saved, Tensor out_grad)
  output : Tensor(x_grad), Tensor(bias_grad)
  infer_meta :
    func : FusedScaleGradInferMeta
  kernel :
    func : fused_scale_grad
    data_type : saved
"""


def generate_from(folder, old="", new=""):
    (folder / "fused_ops.yaml").write_text(FORWARD.replace(old, new))
    (folder / "fused_backward.yaml").write_text(BACKWARD.replace(old, new))
    return generate(folder)


def test_an_array_stands_for_its_tensors(tmp_path):
    (tmp_path / "fused_ops.yaml").write_text(FORWARD.replace("Tensor bias", "Tensor[2] bias"))
    (tmp_path / "fused_backward.yaml").write_text(BACKWARD.replace("Tensor(bias", "Tensor[2](bias"))
    forward, backward = read_ops(tmp_path).values()
    assert [x.name for x in forward.inputs if x.optional] == ["bias_0", "bias_1"]
    assert [y.name for y in backward.outputs] == ["x_grad", "bias_0_grad", "bias_1_grad"]
    header = generate(tmp_path)["generated/ops.h"]
    assert "const Tensor* bias;" in header
    assert "Tensor* bias_grad;" in header
    with pytest.raises(YamlError, match="'bias_1' must not end in a number"):
        generate_from(tmp_path, "Tensor bias", "Tensor bias_1")


def test_a_new_op_appears_everywhere(tmp_path):
    files = generate_from(tmp_path)
    signature = (
        "x: Tensor, bias: Tensor | None=None, factor: float=2.0, note: str='a, b', "
        "axes: Sequence[int]=(0, 1)"
    )
    for package in (
        "incubate/nn/functional",
        "torch/functional",
        "jax/functional",
        "keras/functional",
    ):
        binding = ast.parse(files[f"python/{package}/_ops.py"]).body[-1]
        assert (ast.unparse(binding.args), ast.unparse(binding.returns)) == (signature, "Tensor")
        assert ast.get_docstring(binding).strip() == "Scale x."
        assert "from ._ops import fused_scale" in files[f"python/{package}/__init__.py"]
    assert "F.fused_scale(x, bias=None, factor=2.0," in files["docs/api.md"]
    assert '"seqfuse_fused_scale", 1' in files["python/_paddle/adapter/generated/registrations.inc"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("optional :", "optinal :", "ops.yaml: fused_scale: optinal: .* did you mean 'optional'"),
        ("optional : bias", "optional : b", "ops.yaml: fused_scale: optional: 'b' is unknown"),
        ("double factor", "float factor", "ops.yaml: fused_scale: args: 'float' is unknown"),
        ("factor = 2", "factor = two", "args: factor's default must be of type double"),
        ("= {0, 1}", "= {0.5}", r"args: axes's default must be of type int64_t\[\]"),
        ("Tensor bias", "Tensor x", "args: the name 'x' is used twice"),
        ("Tensor bias", "Tensor lambda", "args: 'lambda' must be .* no Python keyword"),
        ("Tensor(out),", "Tensor out,", "output: 'Tensor out' is not 'Tensor\\(name\\)'"),
        ("  doc : Scale x.\n", "", "ops.yaml: fused_scale: doc: this field is required"),
        ("data_type : x", "data_type : bias", "kernel.data_type: must name an input that is not"),
        (
            "  doc :",
            "  optional : x\n  doc :",
            "(?s)ops.yaml: the field 'optional' is given twice.*line",
        ),
        ("  backward : fused_scale_grad\n", "", "fused_scale: backward: must be fused_scale_grad"),
        ("  doc :", "  linear_in : x\n  doc :", "linear_in: needs bias in the args of"),
        (
            "Tensor out_grad",
            "Tensor y_grad",
            "backward.yaml: fused_scale_grad: args: 'y_grad' is no",
        ),
        ("(x_grad)", "(z_grad)", "backward.yaml: fused_scale_grad: output: 'z_grad' is not"),
        (
            "forward : fused_scale",
            "forward : scale",
            "backward.yaml: .* forward: 'scale' is unknown",
        ),
        ("  doc :", "  summary : out, saved\n  doc :", "summary: must name one output"),
        ("  doc :", "  internal : 1\n  doc :", "internal: must be true or false"),
        ("  doc :", "  added : x\n  doc :", "added: 'x' is unknown"),
        ("  doc :", "  pool : (x -> out)\n  serving : mask\n  doc :", "serving: 'mask' is unk"),
        ("0 : x, out, saved", "0 : x, out", "sharding.rows: must give every output .* lacks saved"),
        ("0 : x, out", "first : x, out", "sharding.rows: 'first' is no axis"),
        ("0 : x, out", "1 if flipped else 0 : x, out", "sharding.rows: 'flipped' is unknown"),
        ("0 : x, out", "0 : y, out", "sharding.rows: 'y' is unknown"),
        ("0 : x, out", "1 : x\n      0 : x, out", "sharding.rows: x has two axes"),
        ("0 : x, out", "0 : out", "sharding.rows: must give an axis to an input"),
        ("    rows :", "    broadcasts : out\n    rows :", "sharding.broadcasts: 'out' is unknown"),
        ("      0 : x, out", "      x, out", "sharding.rows: must map axes to tensors"),
        ("  doc :", "  save_attr : factor\n  doc :", "save_attr: 'factor' is unknown"),
        ("- op :", "op : [", "ops.yaml: while parsing"),
    ],
)
def test_a_mistake_names_the_file_the_op_and_the_field(tmp_path, old, new, message):
    with pytest.raises(YamlError, match=message):
        generate_from(tmp_path, old, new)


def step_with(folder, pool, name="scale_step"):
    step = FORWARD.replace("  backward : fused_scale_grad", f"  pool : {pool}")
    step = step.replace("  doc :", "    columns :\n      1 : x, out, saved\n  doc :")
    (folder / "fused_ops.yaml").write_text(step.replace("fused_scale", name))
    (folder / "fused_backward.yaml").write_text("")
    return read_ops(folder)


def test_a_step_gets_a_pool_variant(tmp_path):
    variant, step = step_with(tmp_path, "(x -> out)").values()
    assert (variant.name, variant.public_name) == ("scale_pool_step", "scale_step")
    assert [tensor.name for tensor in variant.inputs] == ["x", "bias", "state_indices"]
    assert (variant.overwritten, step.overwritten) == ({0: 0}, {})
    assert (variant.attrs, variant.kernel) == (step.attrs, step.kernel)
    assert variant.splits == step.splits[1:]


def test_a_scan_gets_two_serving_variants(tmp_path):
    fields = "(bias -> out)\n  serving : has_initial_state, snapshot_every"
    plain, pooled, scan = step_with(tmp_path, fields, "scale").values()
    assert (plain.name, pooled.name) == ("scale_prefill", "scale_pool_prefill")
    assert [x.name for x in plain.inputs if x.optional] == ["bias", "has_initial_state"]
    assert [x.name for x in pooled.inputs if not x.optional] == ["x", "bias", "state_indices"]
    assert (plain.overwritten, pooled.overwritten) == ({}, {0: 1})
    for variant in (plain, pooled):
        assert (variant.public_name, variant.gradient) == ("scale", None)
        assert (variant.attrs[:-1], variant.attrs[-1].name) == (scan.attrs, "snapshot_every")
        assert variant.outputs[-1].name == "out_snapshots"


def test_a_scan_gets_a_summary_variant(tmp_path):
    summary = step_with(tmp_path, "(bias -> out)\n  summary : out", "scale")["scale_summary"]
    assert (summary.public_name, summary.gradient) == ("scale", None)
    assert [x.name for x in summary.inputs] == ["x", "bias", "y_grad", "state_grad"]
    assert [y.name for y in summary.results if y.optional] == ["out", "transition"]


def test_an_internal_op_has_only_a_binding(tmp_path):
    files = generate_from(tmp_path, "  doc :", "  internal : true\n  doc :")
    assert "def fused_scale(" in files["python/torch/functional/_ops.py"]
    assert "fused_scale" not in files["python/torch/functional/__init__.py"] + files["docs/api.md"]


def test_an_added_input_brings_a_new_name_and_keeps_the_released_one(tmp_path):
    (tmp_path / "fused_ops.yaml").write_text(FORWARD + "  added : bias\n")
    (tmp_path / "fused_backward.yaml").write_text(BACKWARD.replace(", Tensor(bias_grad)", ""))
    ops = read_ops(tmp_path)
    found = [each for each in registrations(ops["fused_scale"], ops) if each.order == 0]
    assert [(each.name, len(each.inputs)) for each in found] == [
        ("seqfuse_fused_scale__bias", 2),
        ("seqfuse_fused_scale", 1),
    ]


@pytest.mark.parametrize(
    ("pool", "message"),
    [("x, out", r"'x' is not '\(input -> output\)'"), ("(z -> out)", "'z' is unknown")],
)
def test_a_bad_pool_is_named(tmp_path, pool, message):
    with pytest.raises(YamlError, match=f"scale_step: pool: {message}"):
        step_with(tmp_path, pool)


def test_writing_keeps_unchanged_files_and_drops_stale_ones(tmp_path):
    write({"a/kept": "1", "stale": "2"}, tmp_path)
    written = (tmp_path / "a/kept").stat().st_mtime_ns
    write({"a/kept": "1"}, tmp_path)
    assert (tmp_path / "a/kept").stat().st_mtime_ns == written
    assert not (tmp_path / "stale").exists()
