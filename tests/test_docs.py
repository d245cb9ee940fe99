"""The manual agrees with the code. Every page is found and checked the same way, so a new one needs no new test."""

import inspect
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

import jaxrl
from docs import reference
from jaxrl.objectives import CONFIGS
from jaxrl.training.config_file import load_config
from tests import tiny, tiny_seq2seq

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": tiny.write_model,
    "google-t5/t5-small": lambda folder: tiny_seq2seq.tokenizer("t5").save_pretrained(folder),
}


def blocks(page, language):
    return [text for kind, text in FENCE.findall(page.read_text()) if kind == language]


def prose(page):
    return FENCE.sub("", page.read_text())


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def each_page(language=None):
    pages = [page for page in PAGES if language is None or blocks(page, language)]
    assert pages
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.parametrize("path", reference.pages(), ids=lambda path: path.name)
def test_a_generated_page_is_current_and_complete(path):
    assert path.read_text() == reference.pages()[path], "Run: python -m docs.reference"
    assert "| None" not in path.read_text()


def test_the_api_page_shows_every_public_name_with_its_signature():
    rows = re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(name for name, _ in rows if "." not in name) == sorted(jaxrl.__all__)
    for name, shown in rows:
        owner, _, method = name.partition(".")
        value = getattr(getattr(jaxrl, owner), method) if method else getattr(jaxrl, owner)
        if shown or inspect.isfunction(value):
            parameters = [x for x in inspect.signature(value).parameters.values() if x.name != "self"]
            bare = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
            assert name + shown == name + str(bare).replace("'", '"')


@each_page()
def test_no_example_escapes_under_another_language(page):
    assert {kind for kind, _ in FENCE.findall(page.read_text())} <= {"python", "yaml", "sh", "json", ""}
    assert "```" not in prose(page)


@pytest.mark.slow
@each_page("python")
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    """In order and in one namespace, with a tiny local model for each one on the hub."""
    monkeypatch.chdir(tmp_path)
    source = "\n".join(blocks(page, "python"))
    for hub_id in set(re.findall(r'"(?!runs/|eval/)([\w-]+/[\w.-]+)"', source)):
        # A folder of that name takes the place of the hub's model, so the example runs as it is written.
        STAND_INS[hub_id](tmp_path / hub_id)
    exec(compile(source, f"the examples of {page.name}", "exec"), {})


@each_page("yaml")
def test_the_yaml_examples_load(page, tmp_path):
    required = {"model": {"name": "any"}, "objective": {"name": "dpo"}}
    for text in blocks(page, "yaml"):
        missing = {key: value for key, value in required.items() if key not in yaml.safe_load(text)}
        (tmp_path / "config.yaml").write_text(text + (yaml.safe_dump(missing) if missing else ""))
        load_config(tmp_path / "config.yaml")


@each_page("sh")
def test_the_shell_examples_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        # A synopsis shows what is optional in brackets.
        match shlex.split(re.sub(r" \[(.*?)\]", "", line.partition(" | ")[0]), comments=True):
            case ["jaxrl", name, *arguments]:
                given = reference.COMMANDS[name].make_context(name, arguments).params
                if given.get("config", "CONFIG") != "CONFIG":
                    load_config(given["config"], given["overrides"] or ())
            case ["make", *words]:
                targets = [word for word in words if "=" not in word]
                assert set(targets) <= set(re.findall(r"^([\w-]+):", Path("Makefile").read_text(), re.MULTILINE))
            case ["python", "-m", module, *_]:
                assert Path(*module.split(".")).with_suffix(".py").is_file() or Path(module, "__main__.py").is_file()
            case ["python", script, *_]:
                assert Path(script).is_file()
            case [script, *arguments] if script.endswith(".sh"):
                usage = subprocess.run(["bash", script, "--help"], capture_output=True, text=True, check=True).stdout
                assert {x for x in arguments if x.startswith("--")} <= set(re.findall(r"--[\w-]+", usage))


@each_page()
def test_the_commands_keys_and_names_in_the_text_exist(page):
    keys = dict(reference.fields_of(jaxrl.Config))
    for objective in CONFIGS.values():
        keys |= dict(reference.fields_of(objective, "objective."))
    for span in code_spans(page):
        if command := re.match(r"jaxrl ([a-z]+)", span):
            flags = {flag for parameter in reference.COMMANDS[command[1]].params for flag in parameter.opts}
            assert set(re.findall(r"--[\w-]+", span)) <= flags, span
        elif name := re.match(r"jaxrl\.([a-zA-Z]\w*)", span):
            assert name[1] in jaxrl.__all__, span
        elif key := re.match(rf"({'|'.join(jaxrl.Config.model_fields)})(\.\w+)+", span):
            is_file = key[2] in (".csv", ".jsonl", ".safetensors", ".source", ".target", ".en", ".de")
            assert key[0] in keys or is_file or key[0].startswith("data.processor_kwargs."), span


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


@each_page()
def test_links_lead_to_files_and_headings(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {target for target, _ in links(PAGES[0])}
