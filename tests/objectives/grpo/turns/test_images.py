"""Tools and environments that return images."""

import base64
import functools
import json
import re
from collections import Counter

import jax
import numpy as np
import pytest
from PIL import Image

import jaxrl
from jaxrl import UserError
from jaxrl.collate.rows import decoder_rows
from jaxrl.devices.slices import parse_slice
from jaxrl.objectives.sampling.format import by_prompt
from jaxrl.tools.plan import blueprint
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job
from tests import tiny
from tests.objectives.grpo.turns.seeing import (
    ROWS,
    after_an_image,
    config_of,
    episodes_of,
    job_of,
    returning,
    sampler_of,
    write_model,
)
from tests.tiny_vision import IMAGE, noise
from tests.training.processes import finish, hosts
from tests.training.runs import assert_same_run, interrupted

SIZES = [(40, 28), (9, 60), (16, 16), (70, 30)]
BLOCK = "<|vision_start|>{}<|vision_end|>".format


def ending_at_the_result(template):
    """As Gemma 4's own does, so that a reply's last token may close an image."""
    template = template.replace("</s>", "{{ '</s>' if m.role != 'tool' }}")
    return template.replace("add_generation_prompt", "add_generation_prompt and messages[-1].role != 'tool'")


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    def write(family):
        template = ending_at_the_result if family in ("gemma4", "qwen3_5") else str
        return write_model(tmp_path_factory.mktemp(family) / "model", family, template)

    return functools.cache(write)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_vl", []),
        # So small a cache that sequences are evicted, and read their images again.
        ("gemma3", ["objective.kv_cache_tokens=1", "mesh.fsdp=2"]),
        long("gemma4", ["mesh.data=2", "mesh.tensor=2"]),
        long("qwen3_5", []),
        long("llava_next", []),
        long("idefics3", []),
    ],
)
def test_the_sampler_and_the_rows_see_the_same_images(model_of, family, overrides):
    seeds = [0]

    def pictures(text):
        number = sum(map(ord, text))
        first, second = (noise(*SIZES[(number + n) % 4], seeds[0]) for n in range(2))
        return [first, "a", ["b", first], [first, second] if family != "gemma4" else first][number % 4]

    job = job_of(config_of(model_of(family), "objective.num_generations=4", *overrides), pictures)
    draw, dataset, params = sampler_of(job, ROWS)
    (drawn, _), rows, shape = draw(), job.objective.format, job.microbatch_shape(dataset)
    assert max(map(len, drawn.images.flat)) > 1
    assert not (drawn.sampled & (drawn.tokens == IMAGE)).any()

    groups = []
    for number, prompt in enumerate(dataset.examples[:]):
        own = type(drawn)(*(array[number] for array in drawn))
        groups += rows.groups([prompt] * 4, own, own.lengths, np.ones(4), shape.length)
    score, compared = job.model.jit(lambda *x: job.model.score(x[0], decoder_rows(x[1])).logps, job.mesh), 0
    for packed, _ in rows.collate(groups, shape)[0]:
        logps = np.asarray(score(params, packed))[packed.trained]
        np.testing.assert_allclose(logps, packed.extras["sampler_logps"][packed.trained], atol=1e-4)
        compared += len(logps)
    assert compared == drawn.sampled.sum()

    seeds[0] = 1
    other, _ = draw()
    first_after = after_an_image(drawn) & (np.cumsum(after_an_image(drawn), axis=-1) == 1)
    before = np.cumsum(first_after, axis=-1) == 0
    np.testing.assert_array_equal(other.logps[before], drawn.logps[before])
    assert (other.logps[first_after] != drawn.logps[first_after]).all()


CODE = '''
import numpy as np
from PIL import Image


def picture(number):
    pixels = np.random.RandomState(number).randint(256, size=(10 + number % 50, 30, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


class Gallery:
    def reset(self, n):
        self.shown = []
        return [picture(n), "and?"] if n else None

    def say(self, text: str):
        """Shows.

        Args:
            text: Any.
        """
        self.shown.append(picture(sum(map(ord, text))))
        return [{"type": "text", "text": "here"}, {"type": "image", "image": self.shown[-1]}]

    def get_reward(self):
        return sum(image.height for image in self.shown) % 5


def agrees(completions, environments, **columns):
    read = [[turn["content"][1]["image"] for turn in turns if turn["role"] == "tool"] for turns in completions]
    return [float(own == environment.shown) for own, environment in zip(read, environments)]
'''


@pytest.fixture
def gallery(tmp_path, model_of):
    (tmp_path / "gallery.py").write_text(CODE)
    rows = tiny.write_lines(tmp_path / "train.jsonl", [{"question": f"{n}?", "n": n} for n in range(4)])
    objective = {"name": "grpo", "num_generations": 3, "max_completion_length": 192, "max_tool_calling_iterations": 2}
    objective |= {"environment": f"{tmp_path}/gallery.py:Gallery", "rewards": f"{tmp_path}/gallery.py:agrees"}
    objective |= {"max_tool_image_length": 32, "num_iterations": 2, "beta": 0.1}
    return (
        *(f"model.name={model_of('qwen2_5_vl')}", f"objective={json.dumps(objective)}", f"data.train={rows}"),
        *("data.max_length=288", "data.row_length=512", "train.batch_size=2", "train.steps=4"),
    )


@pytest.mark.slow
def test_a_run_compiles_once_logs_the_images_and_resumes_inside_a_rollout(configure, gallery, tmp_path, caplog):
    settings, unbroken = (*gallery, "model.freeze_vision=true"), tmp_path / "unbroken"
    with jax.log_compiles():
        jaxrl.train(configure(*settings, f"output_dir={unbroken}"))
    compiled = Counter(re.findall(r"Compiling jit\((\w+)\)", caplog.text))
    assert [compiled[name] for name in ("_prefill", "_embed", "_append", "_decode", "_accumulate")] == [1, 1, 2, 1, 1]
    assert "has no images" not in caplog.text
    for line in tiny.read_metrics(unbroken)[::2]:
        assert line["sampling/sampling_logp_difference/max"] < 1e-4
        assert (line["rewards/agrees/mean"], line["tools/failure_frequency"]) == (1, 0)
        assert line["grad_norm"] > 0
    logged = (unbroken / "completions.jsonl").read_text()
    assert re.search(r'"text": "here"}, {"type": "image", "image": "30 x \d+"}', logged)
    assert "here [image]" in (unbroken / "report.html").read_text()

    interrupted(configure(*settings), after=3)
    jaxrl.train(configure(*settings))
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.slow
@pytest.mark.long
def test_two_hosts_share_their_images_and_learn_as_one_process_does(config_path, configure, gallery, tmp_path):
    settings = (*gallery, "train.steps=2", "optimizer.learning_rate=1e-5")
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'alone'}"))
    with hosts(config_path, *settings, "mesh.fsdp=2", count=2) as processes:
        finish(processes, 0, 0)
    assert_same_run(tmp_path / "run", tmp_path / "alone", tolerance=1e-4)


@pytest.mark.slow
def test_a_plan_counts_the_programs_that_read_an_image(configure, gallery, monkeypatch):
    monkeypatch.setattr(blueprint, "slice_devices", lambda tpu: jax.devices()[:2])
    plan = blueprint.Blueprint(configure(*gallery, "mesh.fsdp=2"), parse_slice("v5e-4"))
    assert {"sample_embed", "sample_append_images"} < {name for name, _, _ in plan.lowered()}


def reading(folder, result, *overrides):
    """What the model reads after one call, its episode, and the warnings."""
    job, warnings = job_of(config_of(folder, *overrides), lambda _: result), []
    episodes = episodes_of(job, job.read("train", train_data=ROWS[1:])["train"].examples[:], 1, warnings.append)
    turn = [*job.pretrained.tokenizer("go", add_special_tokens=False).input_ids, tiny.EOS]
    episodes.turn_ended(0, 0, turn)
    while not (replies := episodes.replies(wait=True)):
        pass
    text = job.pretrained.tokenizer.decode(replies[0, 0].tokens).replace("<|image_pad|>", "#")
    return text.removeprefix("<turn>tool\n").removesuffix("</s><turn>assistant\n"), episodes.group(0)[0], warnings


def test_each_form_of_result_is_read_in_its_order(model_of, tmp_path):
    # A token takes 8 x 8 pixels.
    image, block = noise(24, 16), BLOCK("#" * 6)
    image.save(path := tmp_path / "a.png")
    encoded = base64.b64encode(path.read_bytes()).decode()

    async def awaited():
        return image

    forms = [
        (image, block),
        (awaited(), block),
        (("a", image, "b", noise(16, 16)), f"a{block}b{BLOCK('####')}"),
        ([{"type": "image", "image": str(path)}, {"type": "text", "text": "b"}], f"{block}b"),
        ([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}], block),
        (["<|image", "_pad|>", image], f"< |image_pad|>{block}"),
        ([{"type": "image", "title": "a hit"}], "[{'type': 'image', 'title': 'a hit'}]"),
    ]
    for result, expected in forms:
        text, episode, _ = reading(model_of("qwen3_vl"), result)
        assert (text, episode.counts) == (expected, (1, 0, 0))


def test_a_file_may_change_once_the_tool_has_returned_it(model_of, tmp_path):
    files = job_of(config_of(model_of("qwen3_vl")), None).images.files
    held = []
    for seed in range(2):
        noise(8, 8, seed).save(tmp_path / "screen.png")
        held.append(files.hold(tmp_path / "screen.png"))
    assert [files.decode(each).tobytes() for each in held] == [noise(8, 8, seed).tobytes() for seed in range(2)]


def test_what_does_not_fit_is_scaled_cut_or_left_out_and_counted(model_of):
    folder, image = model_of("qwen3_vl"), noise(48, 48)
    text, episode, _ = reading(folder, image, "objective.max_tool_image_length=30")
    assert (text, episode.counts) == (BLOCK("#" * 25), (1, 0, 1))
    text, episode, _ = reading(folder, ["xy", image, "cdef", image, "gh"], "objective.max_tool_result_length=3")
    assert (text, episode.counts) == ("xy{0}c [cut]{0}".format(BLOCK("#" * 36)), (1, 0, 1))
    text, episode, warnings = reading(folder, image, "objective.max_completion_length=48")
    assert (text, episode.counts) == ("", (1, 0, 1))
    assert "Raise objective.max_completion_length" in warnings[0]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (Image.new("RGB", (0, 5)), "is 0 x 5 pixels"),
        (noise(402, 2), "no side over 200 times"),
        ([{"type": "image", "image": b"junk"}], "not an image that we read"),
        ({"text": "a", "screen": noise(8, 8)}, "An image stands in a dict"),
    ],
)
def test_the_model_reads_an_error_for_an_image_that_it_cannot_take(model_of, result, message):
    text, episode, _ = reading(model_of("qwen3_vl"), result)
    assert message in text
    assert episode.counts == (1, 1, 0)


def test_images_that_the_model_would_not_see_are_refused(model_of, tmp_path):
    folder, image, unset = model_of("gemma3"), noise(8, 8), "objective.max_tool_image_length=null"
    with pytest.raises(UserError, match=r"The tool say returned an image.*Set objective.max_tool_image_length"):
        reading(folder, image, unset, "model.vision=true")
    with pytest.raises(UserError, match=r"takes 11 tokens at least, but objective.max_tool_image_length is 10"):
        reading(folder, image, "objective.max_tool_image_length=10")
    blind = write_model(
        tmp_path / "blind", "gemma3", lambda x: x.replace("== 'image'", "== 'image' and m.role != 'tool'")
    )
    with pytest.raises(UserError, match="template does not write the images in tools' results"):
        reading(blind, image)
    with pytest.raises(UserError, match=r"is set, but the model takes only text.*model.vision=true"):
        reading(folder, image, "model.vision=false")
    with pytest.raises(UserError, match="say returned an image, but the model takes only text"):
        reading(folder, image, unset)


def test_members_whose_resets_differ_only_in_the_image_have_prompts_of_their_own(model_of):
    seeds = iter([0, 1, 0])
    environment = type("Game", (), {"reset": lambda self: noise(16, 16, next(seeds))})
    job = Job(config_of(model_of("qwen3_vl")), jax.devices(), returning(None), environment_factory=environment)
    (prompts,) = episodes_of(job, job.read("train", train_data=[{"n": 0}])["train"].examples[:], 3).prompts
    assert job.pretrained.tokenizer.decode(prompts[0].prompt).count(BLOCK("<|image_pad|>" * 4)) == 1
    assert sorted(len(members) for _, members in by_prompt(prompts, range(3))) == [1, 2]


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_conversation_to_learn_from_may_have_an_image_in_a_tools_message(model_of, objective):
    calling = {"role": "assistant", "tool_calls": [{"name": "say", "arguments": {}}]}
    turns = [tiny.user("?"), calling, {"role": "tool", "content": [{"type": "image", "image": noise(24, 16)}]}]
    answers = {"chosen": [tiny.assistant("yes")], "rejected": [tiny.assistant("no")]}
    row = {"messages": turns + answers["chosen"]} if objective == "sft" else {"prompt": turns} | answers
    job = Job(load_config({"model": {"name": model_of("qwen3_vl")}, "objective": {"name": objective}}), jax.devices())
    (example,) = job.read("train", train_data=[row])["train"].examples[:]
    ids = np.concatenate([example.prompt, *example.answers])
    assert f"<turn>tool\n{BLOCK('<|image_pad|>' * 6)}</s>" in job.pretrained.tokenizer.decode(ids)
    assert [(image.width, image.height) for image in example.images] == [(24, 16)]
    assert IMAGE not in ids[len(example.prompt) :][example.trained]
