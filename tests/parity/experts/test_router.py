"""The loss that balances experts, against transformers' on the whole batch at once."""

import jax
import numpy as np
import pytest

from jaxrl.hub.weights.loading import tensors_of
from jaxrl.training.job import Job
from tests import tiny
from tests.models.families import settings_of
from tests.objectives.gradients import first_batch
from tests.parity.test_families import build

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")

PAIRS = tiny.text_pairs(4)


@pytest.mark.parametrize(
    ("family", "objective", "rows"),
    [
        ("qwen3_moe", "{name: dpo, loss_type: cpo, cpo_alpha: 0}", PAIRS),
        ("gpt_oss", "{name: sft}", [{"prompt": x["prompt"], "completion": x["chosen"]} for x in PAIRS]),
    ],
    ids=["dpo", "sft"],
)
def test_value_gradient_and_load_over_several_microbatches(configure, tmp_path, family, objective, rows):
    folder, theirs = build(tmp_path / "model", settings_of(family, router_aux_loss_coef=0.9))
    config = configure(f"model.name={folder}", f"objective={objective}", "data.packing=false")
    outcome, job = first_batch(config, rows, prepare=lambda params: params), Job(config, jax.devices())
    assert outcome.microbatches == 4

    examples = job.read("train", train_data=rows)["train"].examples
    sequences = [(len(x.prompt), [*x.prompt, *answer]) for x in examples for answer in x.answers]
    ids = torch.tensor([tokens + [0] * (48 - len(tokens)) for _, tokens in sequences])
    # The last token of each is masked, since we never read it.
    is_read = torch.arange(48) < torch.tensor([[len(tokens) - 1] for _, tokens in sequences])
    is_trained = (is_read & (torch.arange(48) >= torch.tensor([[prompt - 1] for prompt, _ in sequences])))[:, :-1]
    output = theirs.requires_grad_(True)(ids, attention_mask=is_read.long(), output_router_logits=True)
    logps = (output.logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0] * is_trained).sum(1)
    if config.objective.name == "sft":
        loss = -logps.sum() / is_trained.sum() + 0.9 * output.aux_loss
    else:
        loss = -torch.nn.functional.logsigmoid(0.1 * (logps[::2] - logps[1::2])).mean() + 0.9 * output.aux_loss
    loss.backward()

    assert outcome.loss == pytest.approx(loss.item(), rel=1e-5)
    ours = tensors_of(job.model, outcome.grads)
    for name, weight in theirs.named_parameters():
        grad = ours[name].leaf if ours[name].layer is None else ours[name].leaf[ours[name].layer]
        assert np.linalg.norm(grad - weight.grad.numpy()) < 1e-3 * weight.grad.norm().item() + 1e-6, name

    experts = job.model.spec.experts
    chosen = [logits[is_read.ravel()].topk(experts.active).indices for logits in output.router_logits]
    load = np.array([np.bincount(each.ravel(), minlength=experts.count) for each in chosen])
    expected = {
        "aux_loss": output.aux_loss.item(),
        "experts/max_load": np.mean(load.max(1) / (is_read.sum().item() * experts.active / experts.count)),
        "experts/frac_unused": np.mean(load == 0),
    }
    assert {name: outcome.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
