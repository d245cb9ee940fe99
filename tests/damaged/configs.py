"""Damaged config files and overrides. They are only loaded, so nothing that they name is opened."""

import functools
import json

import yaml

from jaxrl.objectives import CONFIGS
from jaxrl.training.config_file import dump_config, load_config, section_classes
from tests.damaged.mutations import altered, damaged

_OWN = {
    "dpo": {"beta": 0.1, "loss_type": ["sigmoid"]},
    "grpo": {"rewards": [{"name": "exact_match", "weight": 2}], "num_generations": 4},
    "distill": {"teacher": "./teacher"},
}
ALIASES = "[&a0 [a,a,a,a]," + ",".join(f"&a{n + 1} [{','.join([f'*a{n}'] * 9)}]" for n in range(12)) + "]"
MERGES = "[&m0 {a: 1}," + ",".join(f"&m{n + 1} {{<<: [{','.join([f'*m{n}'] * 9)}]}}" for n in range(12)) + "]"
_TAGS = ["bool", "binary", "set", "omap", "pairs", "map", "seq", "int", "null", "merge", "value", "python/name:int"]
_WORDS = [*(f"!!{tag} " for tag in _TAGS), "&x ", "*x", "<<: ", "? ", "- ", ": ", "---\n", "%YAML 1.1\n", "|\n", "~"]
_WORDS = [word.encode() for word in [*_WORDS, "! ", '"\\U7fffffff"', "&x [*x]", "&x {<<: *x}", ALIASES, MERGES]]
_TEXTS = ["1", "0.5", "1e-3", "null", "true", "a", "[1,2]", "[[1,2],3]", "{a: 1}", '"a b"', "a.py:f", "{path: a}"]


def settings_of(objective):
    return {
        "model": {"name": "./model"} | ({} if objective == "plm" else {"lora": {"rank": 4}}),
        "objective": {"name": objective} | _OWN.get(objective, {}),
        "data": {"train": [{"path": "a.csv", "columns": {"prompt": "q"}}], "eval": {"one": "b.csv"}},
        "optimizer": {"learning_rate": 0.001},
        "train": {"steps": 3, "batch_size": 8},
        "mesh": {"fsdp": 1},
    }


@functools.cache
def _keys(objective):
    keys = [f"{name}.{key}" for name, kind in section_classes(objective).items() for key in kind.model_fields]
    return [*keys, "output_dir", "model", "objective", "data", "data.eval.one.split", "model.lora.target_modules"]


def _loaded(source, overrides=()):
    """A run also writes its config."""
    return dump_config(load_config(source, overrides)).encode()


def read_yaml(path, contents):
    path.write_bytes(contents)
    return _loaded(path)


def read_override(override, objective="dpo"):
    # As Python decodes a command line.
    return _loaded(settings_of(objective), [override.decode(errors="surrogateescape")])


def _files(folder):
    def make(rng):
        objective = rng.choice(list(CONFIGS))
        settings, is_altered = settings_of(objective), rng.random() < 0.3
        if is_altered:
            settings = altered(settings, rng, [key.rpartition(".")[2] for key in _keys(objective)])
        text = (json.dumps if rng.random() < 0.3 else yaml.safe_dump)(settings).encode()
        return (text if is_altered else damaged(text, rng, _WORDS),)

    return make, functools.partial(read_yaml, folder / "config.yaml")


def _overrides(_):
    def make(rng):
        objective = rng.choice(list(CONFIGS))
        key, text = rng.choice(_keys(objective)).encode() + b"=", rng.choice(_TEXTS).encode()
        if (chance := rng.random()) < 0.2:
            return damaged(key + text, rng, _WORDS), objective
        if chance < 0.5:
            return key + json.dumps(altered([1], rng, ["name", "path", "weight", "a"])).encode(), objective
        return key + damaged(text, rng, _WORDS), objective

    return make, read_override


PARSERS = {"yaml": _files, "overrides": _overrides}
