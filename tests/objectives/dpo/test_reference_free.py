import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import UserError
from jaxrl.losses.reference_free import cpo_loss, orpo_loss, simpo_loss
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.training.job import Job
from tests.models.loading import load
from tests.objectives.gradients import assert_same, first_batch, nudged

MIXTURE = "objective.loss_type=[simpo,orpo,cpo]", "objective.loss_weights=[1,2,3]", "objective.cpo_alpha=0.5"
OPTIONS = "objective.beta=0.4", "objective.simpo_gamma=0.2", "objective.label_smoothing=0.1"


def plain_logps(model, params, pairs):
    """Each sequence alone, from whole logits: the sums over answers and over prompts, both `[2, pairs]`."""
    wholes = [(len(x.prompt), [*x.prompt, *x.answers[side]]) for side in (0, 1) for x in pairs]
    ids, slots = np.array([whole + [0] * (48 - len(whole)) for _, whole in wholes]), np.arange(48)
    hidden, _ = model.forward(params, ids, np.broadcast_to(slots, ids.shape), np.full_like(ids, 48))
    logps = jnp.take_along_axis(jax.nn.log_softmax(model.logits(params, hidden))[:, :-1], ids[:, 1:, None], -1)[..., 0]
    in_prompt = np.array([slots[1:] < start for start, _ in wholes])
    in_answer = np.array([slots[1:] < len(whole) for _, whole in wholes]) & ~in_prompt
    return [(logps * mask).sum(1).reshape(2, -1) for mask in (in_answer, in_prompt)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["data.row_length=96"],
        ["objective.layout=concatenated", "mesh.fsdp=2"],
        ["objective.orpo_completion_only=true"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_a_mixture_is_the_public_losses_with_cross_entropies_weighted_by_tokens(configure, model_dir, overrides):
    config = configure(*MIXTURE, *OPTIONS, *overrides)
    pairs, (model, params, _) = Job(config, jax.devices()).read("train")["train"].examples[:4], load(model_dir)
    lengths = np.array([[len(answer) for answer in x.answers] for x in pairs]).T

    def loss(params):
        logps, prompts = plain_logps(model, params, pairs)
        nll = orpo_nll = -logps[0].sum() / lengths[0].sum()
        if not config.objective.orpo_completion_only:
            orpo_nll = -(logps + prompts)[0].sum() / (lengths[0].sum() + sum(len(x.prompt) - 1 for x in pairs))
        simpo = simpo_loss(*logps, *lengths, beta=0.4, simpo_gamma=0.2, label_smoothing=0.1)
        orpo = orpo_loss(*logps, *lengths, beta=0.4) + logps[0] / lengths[0] + orpo_nll
        cpo = cpo_loss(*logps, beta=0.4, cpo_alpha=0.0, label_smoothing=0.1) + 0.5 * nll
        return (simpo + 2 * orpo + 3 * cpo).mean(), (orpo_nll, 0.4 * (logps / lengths)[0].mean())

    (value, metrics), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(nudged(params))
    outcome = first_batch(config)
    assert_same(outcome, outcome._replace(loss=value, grads=grads))
    np.testing.assert_allclose([outcome.metrics[key] for key in ("nll_loss", "rewards/chosen")], metrics, rtol=1e-5)


@pytest.mark.slow
def test_orpo_never_predicts_an_images_placeholder(configure, monkeypatch):
    config = configure("objective.loss_type=orpo")
    pairs = Job(config, jax.devices()).read("train")["train"].examples[:4]
    placeholder = int(pairs[0].prompt[-1])
    monkeypatch.setattr(LanguageModel, "never_sampled", (placeholder,))
    weights = Job(config, jax.devices()).objective.term_weights(pairs)
    # Each prompt opens with BOS and ends with its only "?". `first_batch` checks that the step counts the same.
    assert weights["prompt_and_chosen_tokens"] == sum(len(x.prompt) - 2 + len(x.answers[0]) for x in pairs)
    first_batch(config)


@pytest.mark.parametrize(("loss_type", "passes"), [("[simpo,orpo,cpo,sft]", 1), ("[sigmoid,simpo]", 2)])
def test_the_reference_runs_only_if_a_loss_reads_it(configure, monkeypatch, loss_type, passes):
    calls, forward = [], LanguageModel.forward
    monkeypatch.setattr(LanguageModel, "forward", lambda *x: calls.append(x) or forward(*x))
    config = configure(f"objective.loss_type={loss_type}")
    assert np.isfinite(first_batch(config).loss)
    assert len(calls) == passes
    assert len(Job(config, jax.devices()).objective.auxiliary_models()) == passes - 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["loss_type=simp"], "Did you mean 'simpo'"),
        (["loss_type=simpo", "precompute_ref_log_probs=true"], "precompute_ref_log_probs has no effect"),
        (["loss_type=simpo", "cpo_alpha=0.5"], "cpo_alpha has no effect"),
        (["loss_type=simpo", "simpo_gamma=-1"], "simpo_gamma"),
        (["loss_type=cpo", "f_divergence_type=forward_kl"], "f_divergence_type"),
        (["loss_type=cpo", "label_smoothing=0.5"], "label_smoothing must be"),
        (["loss_type=orpo", "label_smoothing=0.1"], "label_smoothing has no effect"),
        (["simpo_gamma=1"], "simpo_gamma has no effect"),
        (["orpo_completion_only=true"], "orpo_completion_only has no effect"),
    ],
)
def test_an_option_that_would_be_ignored_or_misread_is_refused(configure, overrides, message):
    with pytest.raises(UserError, match=message):
        configure(*(f"objective.{override}" for override in overrides))
