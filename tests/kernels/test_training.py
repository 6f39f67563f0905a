"""The manual's recipes for fine-tuning and distilling, on real models."""

import re
from pathlib import Path

import pytest
import torch

import mmlu_fast
from tests.kernels.test_gradients import Plain

PAGE = Path(__file__).parents[2] / "docs" / "training.md"


def losses_of_the_recipes():
    """[2 recipes, steps]"""
    losses = []
    fine_tune, distil, *_ = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)
    names = {"print": losses.append}
    exec(fine_tune + distil, names)
    names.clear()  # which frees the models
    return torch.tensor(losses).view(2, -1)


@pytest.mark.slow
def test_the_losses_follow_plain_pytorchs(pretrained, monkeypatch):
    for size in ("135M", "360M"):
        pretrained(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    found = losses_of_the_recipes()

    def choice_softmax(hidden, choice_ids, **head):
        return Plain().choices(head | {"hidden": hidden}, None, torch.tensor(choice_ids))

    def kl_divergence(hidden_p, weight_p, hidden_q, weight_q, **pairs):
        p, q = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
        p.update(hidden=hidden_p, weight=weight_p)
        q.update(hidden=hidden_q, weight=weight_q)
        return Plain().kl(p, q, None)

    monkeypatch.setattr(mmlu_fast, "choice_softmax", choice_softmax)
    monkeypatch.setattr(mmlu_fast, "kl_divergence", kl_divergence)
    torch.testing.assert_close(found, losses_of_the_recipes(), rtol=1e-4, atol=0)
    assert (found[:, 1:] < 0.995 * found[:, :-1]).all()  # each step moves a loss by far more than that tolerance
