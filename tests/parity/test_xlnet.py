from functools import partial

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.collate.permutation import permutation_batch
from jaxrl.hub.weights.loading import tensors_of
from jaxrl.losses.likelihood import cross_entropy
from jaxrl.objectives.batches import Context
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job
from tests import tiny_xlnet
from tests.tiny_xlnet import MEMORY, RECORDED, REUSE, VARIATIONS, inputs, load

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

assert_close = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)


def their_model(folder, **settings):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **settings)
    assert isinstance(model, transformers.XLNetLMHeadModel)
    assert not any(report.values())
    return model


def tensors(batch):
    arrays = {name: torch.tensor(np.array(array)) for name, array in batch.items()}
    return arrays | {"labels": arrays["labels"].long()}


def their_output(model, given):
    remembered = given.memory.states[:, :, given.memory.valid[0]]
    mems = list(torch.tensor(remembered).transpose(1, 2)) if remembered.size else None
    return model(**tensors(given.batch), token_type_ids=torch.tensor(given.segment_ids), mems=mems, use_mems=True)


def our_output(model, params, given):
    def loss_of(params):
        logits, memory = model.predict(params, *given, reuse_len=REUSE)
        return cross_entropy(logits, given.batch["labels"]).mean(), (logits, memory)

    return jax.jit(jax.value_and_grad(loss_of, has_aux=True))(params)


@pytest.mark.parametrize(
    ("name", "bi_data", "remembered"),
    [("plain", True, MEMORY), ("untied", True, MEMORY), ("plain", False, 1), ("plain", True, 0)],
)
def test_logits_loss_memory_and_gradients(tmp_path, name, bi_data, remembered):
    given = inputs(bi_data=bi_data, remembered=remembered)
    # One case runs as it would on a TPU.
    options = {"remat": "full", "kernel": "pallas"} if name == "untied" else {"remat": "elementwise"}
    model, params = load(tiny_xlnet.write_model(tmp_path, **VARIATIONS[name]), **options)
    (loss, (logits, memory)), grads = our_output(model, params, given)
    peer = their_model(tmp_path, bi_data=bi_data, mem_len=MEMORY, reuse_len=REUSE)
    theirs, used = their_output(peer, given), given.batch["labels"] != -100

    assert_close(logits[used], theirs.logits.detach()[used])
    assert_close(loss, theirs.loss.item())
    assert (memory.valid.sum(1) == min(remembered + REUSE, MEMORY)).all()
    assert_close(memory.states[:, :, memory.valid[0]], torch.stack(theirs.mems).transpose(1, 2))
    theirs.loss.backward()
    ours = {key: x.leaf if x.layer is None else x.leaf[x.layer] for key, x in tensors_of(model, grads).items()}
    jax.tree.map(assert_close, ours, {key: weight.grad.numpy() for key, weight in peer.named_parameters()})


def test_a_model_that_transformers_built_and_saved(tmp_path):
    torch.manual_seed(0)
    settings = tiny_xlnet.SETTINGS | {"initializer_range": 0.3, "bi_data": True, "dropout": 0.1}
    peer = transformers.XLNetLMHeadModel(transformers.AutoConfig.for_model(**settings)).eval()
    peer.save_pretrained(tmp_path)
    (loss, _), _ = our_output(*load(tmp_path), inputs())
    assert_close(loss, their_output(peer, inputs()).loss.item())


def test_with_nothing_visible_transformers_shows_a_target_its_own_token(tmp_path):
    peer, given = their_model(tiny_xlnet.write_model(tmp_path)), inputs(remembered=0)
    given.batch["perm_mask"][:] = True
    before = their_output(peer, given).logits[0, 0]
    given.batch["input_ids"][0, 0] = tiny_xlnet.EOD
    assert not torch.allclose(their_output(peer, given).logits[0, 0], before, atol=1e-3)


def settings_for(folder, **model):
    return {
        "output_dir": folder / "run",
        "model": {"name": tiny_xlnet.write_model(folder / "model"), **model},
        "objective": {"name": "plm", "num_predict": 6, "perm_size": 6},
        "data": {"max_length": 24},
        "optimizer": {"learning_rate": 1e-2},
        "train": {"steps": 2, "batch_size": 4},
        "mesh": {"fsdp": 1},
    }


def test_the_objective_over_three_steps_with_memory_and_the_batch_as_transformers_takes_it(tmp_path):
    job = Job(load_config(settings_for(tmp_path)), jax.devices())
    dataset, programs = job.read("train", train_data=tiny_xlnet.lines(60))["train"], job.programs(steps=3)
    params, loss_of = job.load_starting_weights(programs.abstract_state.params), jax.jit(job.objective.loss)
    draw = jax.jit(partial(permutation_batch, num_predict=6, reuse_len=12, perm_size=6))
    peer, carry, mems = (
        their_model(tmp_path / "model", bi_data=True, mem_len=18, reuse_len=12),
        programs.start_carry(),
        None,
    )
    for step in range(3):
        examples, key = dataset.examples[4 * step : 4 * step + 4], jax.random.key(step)
        (microbatch,) = job.objective.collate(examples, job.microbatch_shape(dataset)).microbatches
        terms, _, carry, _ = loss_of(params, microbatch, Context({}, key, None, carry))

        rows, keys = microbatch.rows, jax.vmap(partial(jax.random.fold_in, key))(np.arange(4))
        batch = tensors(draw(keys, rows.input_ids, word_starts=rows.word_starts))
        theirs = peer(**batch, token_type_ids=torch.tensor(rows.segment_ids), mems=mems, use_mems=True)
        mems = theirs.mems
        assert_close(terms["targets"].mean(), theirs.loss.item())
        assert_close(carry.states[:, :, carry.valid[0]], torch.stack(mems).transpose(1, 2))


@pytest.mark.parametrize("from_scratch", [False, True])
def test_transformers_loads_an_export(tmp_path, from_scratch):
    result = jaxrl.train(settings_for(tmp_path, from_scratch=from_scratch), train_data=tiny_xlnet.lines(60))
    (loss, _), _ = our_output(*load(result.model_dir), inputs())
    assert_close(loss, their_output(their_model(result.model_dir, bi_data=True), inputs()).loss.item())
    assert abs(loss - RECORDED["plain"]) > 1e-3
    assert transformers.AutoTokenizer.from_pretrained(result.model_dir).sep_token_id == tiny_xlnet.SEP
