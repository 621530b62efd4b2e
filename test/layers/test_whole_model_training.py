"""The benchmark's models learn as they do with PyTorch's own ops around the scans."""

from types import SimpleNamespace

import numpy as np
import pytest
import runners

torch = runners.require_host("torch")

from benchmark import models, unfused  # noqa: E402
from seqfuse.torch import functional as F  # noqa: E402

STEPS, VOCABULARY = 200, 512


def unfused_ops():
    """They keep the scans, and the ops that version 0.1 had."""
    ops = SimpleNamespace(**{**vars(F), **vars(unfused)})
    ops.fused_rwkv7_key = lambda k, logit, *weights, **_: F.fused_rwkv7_key(
        k, logit.sigmoid(), *weights
    )
    return ops


def model_of(block, ops):
    torch.manual_seed(0)
    with torch.device("cuda"):
        blocks = [block(ops, index) for index in range(3)]
        return models.Model(VOCABULARY, models.WIDTH, blocks, ops=ops).bfloat16()


def losses_of(model, texts):
    """With float32 master weights. It returns the mean loss of each 20 steps."""
    masters = [each.detach().float() for each in model.parameters()]
    optimizer, losses = torch.optim.AdamW(masters, 3e-4, fused=True), []
    for tokens in texts:
        logits = model(tokens[:, :-1])[0].float()
        losses.append(torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:]))
        grads = torch.autograd.grad(losses[-1], list(model.parameters()))
        for master, grad in zip(masters, grads, strict=True):
            master.grad = grad.float()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(list(model.parameters()), masters)
    return torch.stack(losses).view(-1, 20).mean(1).tolist()


@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["gpu"])
@pytest.mark.parametrize(
    "block", [models._Rwkv7, lambda F, _: models._Mamba3(F)], ids=["rwkv7", "mamba3"]
)
def test_the_loss_follows_the_unfused_models(eager, block):
    """In the texts, half of the tokens are a function of the one that came two before."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        texts, follower = torch.randint(VOCABULARY, (STEPS, 8, 257)), torch.randperm(VOCABULARY)
        for step in range(2, texts.shape[2]):
            follows, own = torch.rand(texts.shape[:2]) < 0.5, texts[..., step]
            texts[..., step] = follower[texts[..., step - 2]].where(follows, own)
    expected, actual = [losses_of(model_of(block, ops), texts) for ops in (unfused_ops(), F)]
    assert expected[-1] < expected[0] - 0.5
    np.testing.assert_allclose(actual, expected, rtol=0.01)
