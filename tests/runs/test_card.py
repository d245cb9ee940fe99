"""Model cards: what they say, what they leave out, and that users' text stays text."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

import jaxrl
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.runs.card import card_of
from jaxrl.training.config_file import load_config
from tests import tiny

pytestmark = pytest.mark.shares_programs

STORED = Path(__file__).parents[1] / "stored" / "format-1"
MARKDOWN = MarkdownIt("commonmark").enable("table")


@pytest.fixture(autouse=True)
def _hub_cache(tmp_path, monkeypatch):
    """A machine that has fetched one model and one dataset."""
    for name in ("models--them--reference", "datasets--them--pairs"):
        (tmp_path / "hub" / name).mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def render(model_dir):
    """The card of a DPO run with these changes to its config and its manifest."""
    model = Pretrained(ModelConfig(name=model_dir)).model("cpu")

    def render(changes=(), metrics=(), **facts):
        config = load_config({"model": {"name": "them/base"}, "objective": {"name": "dpo"}}).model_dump(mode="json")
        for key, value in dict(changes).items():
            section, _, name = key.rpartition(".")
            (config[section] if section else config)[name] = value
        manifest = {"format_version": 2, "base_model": "them/base", "base_revision": None, "config": config} | facts
        return card_of(manifest, {"step": 7} | dict(metrics)).render(model, is_adapter=False).decode()

    return render


def settings_in(card):
    (block,) = [token for token in MARKDOWN.parse(ModelCard(card).text) if token.info == "yaml"]
    return yaml.safe_load(block.content)


def metrics_in(card):
    tokens = MARKDOWN.parse(ModelCard(card).text)
    cells = [tokens[at + 1].children[0].content for at, token in enumerate(tokens) if token.type == "td_open"]
    return dict(zip(cells[::2], cells[1::2], strict=True))


def test_a_card_has_the_base_the_method_the_settings_and_the_metrics(render):
    card = render(
        {"data.train": ["hf:them/pairs", "tfds:squad"], "objective.ref_model": "them/reference"},
        {"loss": 0.25, "step_time": 3.0, "num_tokens": 1234567, "eval/loss": 0.5, "grad_norm": None},
        base_revision="v2",
        forked_from={"run": "/runs/first", "step": 4},
        best={"metric": "eval/loss", "step": 7},
    )
    assert ModelCard(card).data.to_dict() == {
        "base_model": "them/base",
        "datasets": ["them/pairs"],
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["jaxrl", "dpo"],
    }
    assert metrics_in(card) == {"eval/loss": "0.5", "loss": "0.25", "num_tokens": "1234567", "grad_norm": "not finite"}
    settings = settings_in(card)
    assert settings["data"] == {"train": ["hf:them/pairs", "tfds:squad"]}
    assert (settings["objective"]["beta"], settings["objective"]["ref_model"]) == (0.1, "them/reference")
    assert settings["optimizer"]["learning_rate"] == 1e-6
    assert all(fact in card for fact in ("revision `v2`", "from step 4 of another", "best by `eval/loss`"))
    assert "best by" not in render(best={"metric": "eval/loss", "step": 5})


def test_random_weights_have_no_base_model(render):
    assert ModelCard(render({"model.from_scratch": True})).data.base_model is None


@pytest.mark.parametrize(
    "place", ["/home/secret/x", "gs://secret/x", "secret/x", "secret", "~/secret", "../secret", "/my secret/a secret"]
)
def test_no_key_gives_a_place_away(render, place):
    keys = "output_dir", "model.name", "model.adapter", "model.chat_template_path", "objective.ref_model"
    changes = dict.fromkeys([*keys, "train.cache_dir", "train.resume_from_checkpoint"], place) | {
        "data.train": [place, f"hf:{place}", {"path": "tfds:squad", "data_dir": place}, {"path": place, "split": "a"}],
        "data.eval": {"one": place, "two": [{"path": place}]},
        "objective.loss_type": ["sigmoid", f"{place}/losses.py:hinge"],
        "objective.rewards": [{"name": f"{place}.py:polite"}],
        "objective.tools": [f"{place}/tools.py:add"],
        "objective.environment": f"{place}/world.py:World",
        "train.callbacks": [f"{place}.py:Watch"],
        "train.metric_for_best_model": (metric := f"eval/rewards/{place}.py:polite/mean"),
    }
    facts = {"forked_from": {"run": place, "step": 1}, "best": {"metric": metric, "step": 7}}
    card = render(changes, {metric: 1.0}, base_model=place if "://" in place else f"/{place}", **facts)
    assert "secret" not in card
    assert ModelCard(card).data.base_model is None
    assert metrics_in(card) == {"eval/rewards/polite/mean": "1"}
    assert settings_in(card)["objective"]["loss_type"] == ["sigmoid", "hinge"]
    assert settings_in(card)["objective"]["tools"] == ["add"]


def test_the_credentials_in_a_rewards_options_are_hidden(render):
    options = {"api_key": "secret", "headers": {"Authorization": "secret"}, "HF_TOKEN": "secret", "style": "strict"}
    card = render({"objective.rewards": [{"name": "judge.py:score", "options": options}]})
    assert "secret" not in card
    assert settings_in(card)["objective"]["rewards"][0]["options"]["style"] == "strict"


@pytest.mark.parametrize(
    "path",
    [
        *("/home/secret/x", "/secret.bin", "gs://secret/x", "file:///secret", "https://me:secret@host/", "~/secret"),
        *("./secret", "../../secret", "$HOME/secret", r"C:\Users\secret\x", "secret/data.jsonl", "secret run/a"),
    ],
)
def test_a_path_in_free_text_or_in_a_name_is_hidden(render, path):
    changes = {
        "output_dir": "secret run/a",
        "data.prefix": f"see {path} now",
        "data.chat_template_kwargs": {path: path},
    }
    card = render(changes, {f"eval/{path}": 1.0, f"size:{path}": 2.0, f"size:{path}/b": 3.0})
    assert "secret" not in card
    assert settings_in(card)["data"]["prefix"] == "see (not shown) now"
    assert sorted(metrics_in(card).values()) == ["1", "2", "3"]


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script><img src=x onerror=alert(1)>",
        "\n```\n# Heading\n````\n[link](x) ![image](x)\n~~~\n",
        "\n---\nlicense: other\n---\n",
        "a | b \\| c` **d** `` $$e$$ --> &amp;",
        "\r\x1b[2J\u202e\u2028\x85\ud800 é",
        "!!python/object:os.system {a: &b [*b]}",
        r"^<think>.*?</think>\s*\d+/\d+ and/or /no_think$",
    ],
)
def test_users_text_stays_text(render, text):
    def card_with(text):
        changes = {"data.prefix": text, "data.columns": {text: text}, "objective.rewards": [{"pattern": text}]}
        return render(changes, {f"eval/{text}": 1.0}, base_revision=text, best={"metric": text, "step": 7})

    def structure(card):
        tokens = MARKDOWN.parse(ModelCard(card).text)
        return [(token.type, [child.type for child in token.children or ()]) for token in tokens]

    card, harmless = card_with(text), card_with("harmless")
    assert structure(card) == structure(harmless)
    assert ModelCard(card).data.to_dict() == ModelCard(harmless).data.to_dict()
    assert settings_in(card)["data"] == {"prefix": text, "columns": {text: text}}
    assert card.replace("\n", "").isprintable()


def test_a_saved_model_has_a_card_with_what_is_known(model_dir, tmp_path):
    jaxrl.save_model(jaxrl.load_model(model_dir, mesh={"fsdp": 1}), tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.base_model, card.data.library_name) == (None, "transformers")
    assert "AutoModelForCausalLM" in card.text
    assert model_dir.name not in card.content


@pytest.mark.slow
def test_a_stored_run_s_export_has_the_metrics_of_its_step(command, tmp_path):
    run = shutil.copytree(STORED / "lora", tmp_path / "lora")
    step = int(next((run / "checkpoints").glob("[0-9]*")).name)
    with (run / "metrics.jsonl").open("a") as log:
        log.write(json.dumps({"step": step + 1, "loss": 99.0}) + "\n")
    card = Path(command("export", run, "--adapter-only").out.strip(), "README.md").read_text()
    assert float(metrics_in(card)["loss"]) == pytest.approx(tiny.read_metrics(run)[step - 1]["loss"], rel=1e-4)
    assert ModelCard(card).data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}
    assert settings_in(card)["model"]["lora"]["rank"] == 2


@pytest.mark.slow
def test_each_of_a_run_s_folders_has_a_card(configure, model_dir, tmp_path):
    best = "data.eval_fraction=0.3", "train.eval_every=1", "train.metric_for_best_model=eval/loss"
    jaxrl.train(configure("model.lora={rank: 2}", "train.steps=2", *best))
    losses = [line["eval/loss"] for line in tiny.read_metrics(tmp_path / "run")]
    for folder, loss in [("model", losses[-1]), ("adapter", losses[-1]), ("best", min(losses))]:
        card = (tmp_path / "run" / folder / "README.md").read_text()
        assert ModelCard(card).data.library_name == ("peft" if folder == "adapter" else "transformers")
        assert float(metrics_in(card)["eval/loss"]) == pytest.approx(loss, rel=1e-4)
        assert tmp_path.name not in card
        assert model_dir.name not in card


@pytest.mark.slow
def test_a_longer_run_replaces_its_model_and_its_card_but_not_an_edited_one(configure, tmp_path):
    run = tmp_path / "run"
    jaxrl.train(configure("model.lora={rank: 2}", "train.steps=1"))
    before = (run / "adapter/adapter_model.safetensors").read_bytes()
    (run / "adapter/README.md").write_text("Mine.")
    jaxrl.train(configure("model.lora={rank: 2}", "train.steps=2"))
    assert "Metrics at step 2" in (run / "model/README.md").read_text()
    assert (run / "adapter/README.md").read_text() == "Mine."
    assert (run / "adapter/adapter_model.safetensors").read_bytes() != before
    assert not [*run.glob("model/.*"), *run.glob("adapter/.*")]
