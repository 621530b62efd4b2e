"""Random shapes and options for the property tests of the rotary ops."""

import numpy as np
from op_test import Case, normal, scattered

STYLES = ["half", "interleaved"]


def random_sizes(random):
    """batch_size, seq_len, head_dim and rotary_dim, on both sides of every kernel's limits."""
    batch_size = int(random.choice([0, 1, 2, 3], p=[0.04, 0.46, 0.25, 0.25]))
    seq_len = int(random.choice([0, 1, 2, 7, 33, 70], p=[0.05, 0.2, 0.15, 0.2, 0.2, 0.2]))
    head_dim = int(random.choice([6, 8, 16, 24, 32, 40, 64, 72, 80, 96, 128, 256, 288, 512, 544]))
    step = int(random.choice([2, 8, 16]))
    partial = step * int(random.integers(head_dim // step + 1))
    return batch_size, seq_len, head_dim, partial if partial and random.random() < 0.4 else head_dim


def random_layout(random):
    return scattered(random) if random.random() < 0.4 else None


def random_options(random, batch_size, seq_len, head_dim, rotary_dim):
    """A Case with the options of fused_rope, still without the tensors to turn."""

    def chance(probability):
        return random.random() < probability

    case = Case({}, {"style": STYLES[random.integers(2)]}, layout=random_layout(random))
    index_type = random.choice(["int32", "int64"])
    pairs, sequences = rotary_dim // 2, batch_size

    if chance(0.25):
        case.attrs["inv_freq"] = random.random(pairs)
    elif chance(0.25):
        case.inputs["inv_freq"], case.dtypes["inv_freq"] = random.random(pairs), "float32"
    else:
        case.attrs.update(rotary_dim=rotary_dim, base=float(random.choice([100, 1e4, 1e6])))
    if chance(0.3):
        case.attrs["scale"] = 0.5 + random.random()
    if batch_size == 1 and chance(0.5):
        inner = np.sort(random.integers(0, seq_len + 1, random.integers(5)))
        case.inputs["cu_seqlens"] = np.array([0, *inner, seq_len], index_type)
        sequences = len(inner) + 1
    if chance(0.4):
        shape = [batch_size if chance(0.7) else 1, seq_len]
        if chance(0.4):
            axes = int(random.integers(1, 5))
            case.attrs["mrope_sections"] = random.multinomial(pairs, [1 / axes] * axes).tolist()
            case.attrs["mrope_interleaved"] = chance(0.5)
            shape.insert(0, axes)
        case.inputs["position_ids"] = random.integers(-9, 5000, shape).astype(index_type)
    if chance(0.3):
        case.attrs["offset"] = int(random.integers(5000))
    elif chance(0.3):
        case.inputs["offset"] = random.integers(0, 5000, sequences).astype(index_type)
    for name in ("q_norm", "k_norm"):
        if chance(0.5):
            case.inputs[name] = normal(head_dim, random=random)
            case.dtypes.update({name: "float32"} if chance(0.5) else {})
    return case
