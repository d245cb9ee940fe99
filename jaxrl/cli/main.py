"""The `jaxrl` command. Each subcommand imports what it needs, so that `--help` is quick."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from jaxrl import __version__
from jaxrl.cli.process import as_a_command
from jaxrl.cli.terminal import warnings_only
from jaxrl.errors import UserError
from jaxrl.wording import plain

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigPath = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, such as configs/dpo.yaml.")]
Overrides = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Overrides, such as train.steps=100.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


class _TakesOverrides(TyperCommand):
    """Explains an override that is written as a flag, as it is for TRL. No flag has a dot or an underscore."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for argument in args:
            if key := re.match(r"--(\w+[._][\w.]+)", argument):
                raise UserError(f"There is no option {key[0]}. To set a key of the config, write {key[1]}=VALUE.")
        return super().parse_args(ctx, args)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"jaxrl {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Tune Hugging Face language and vision-language models with JAX, on Cloud TPU or a CPU."""


@app.command()
def demo(output_dir: Annotated[str | None, Option(metavar="DIR", help="Keep the run in this folder.")] = None) -> None:
    """Tune a small model with DPO, in a few minutes.

    It shows the model's answers before and after.
    """
    from jaxrl.cli.reports import print_demo
    from jaxrl.tools.demo import run_demo

    print_demo(run_demo(output_dir))


@app.command(cls=_TakesOverrides)
def train(config: ConfigPath, overrides: Overrides = None) -> None:
    """Train, or resume the run in output_dir."""
    from jaxrl.training import config_file, trainer

    trainer.train(config_file.load_config(config, overrides or ()))


@app.command(cls=_TakesOverrides)
def inspect(
    config: ConfigPath,
    overrides: Overrides = None,
    rows: Annotated[
        int | None, Option(min=0, metavar="N", help="Show this many rows of the first step; by default 2.")
    ] = None,
    line: Annotated[
        list[int] | None, Option(metavar="N", help="Show the training record at this line instead; may be repeated.")
    ] = None,
    as_json: AsJson = False,
    html: Annotated[str | None, Option(metavar="FILE", help="Also write it as an HTML page.")] = None,
) -> None:
    """Show what a config would train on, without loading weights.

    It shows rows token by token, masks, lengths, padding, and the records that are cut or dropped.
    """
    from jaxrl.cli.inspection import print_inspection
    from jaxrl.pages.rendering import write_inspection
    from jaxrl.tools.inspection import inspector
    from jaxrl.training.config_file import load_config

    inspection = inspector.inspect(load_config(config, overrides or ()), rows, line or ())
    if as_json:
        print(inspection.as_json())
    else:
        print_inspection(inspection)
    if html is not None:
        write_inspection(inspection, html)
    if inspection.refusal:
        raise UserError(f"Training would stop here. {inspection.refusal}")


@app.command("eval", cls=_TakesOverrides)
def evaluate(
    config: ConfigPath,
    overrides: Overrides = None,
    run: Annotated[str | None, Option(metavar="DIR", help="Score this run's newest checkpoint.")] = None,
    step: Annotated[int | None, Option(metavar="N", help="Score that run's checkpoint of this step instead.")] = None,
    predictions: Annotated[
        str | None, Option(metavar="FILE", help="Write what seq2seq, GRPO or distillation generates here.")
    ] = None,
) -> None:
    """Score a model or a checkpoint on data.eval.

    The model is model.name, unless a run is given. The metrics are printed as one JSON object.
    """
    from jaxrl.devices import hosts
    from jaxrl.runs import log
    from jaxrl.training import config_file, evaluation

    settings = config_file.load_config(config, overrides or ())
    metrics = evaluation.evaluate(settings, run=run, step=step, predictions=predictions)
    if hosts.is_leader():
        print(log.as_json_line(metrics))


@app.command()
def compare(
    runs: Annotated[list[str], Argument(metavar="RUN", help="Run folders, local or gs://.")],
    html: Annotated[str | None, Option(metavar="FILE", help="Also write an HTML page, with the curves.")] = None,
) -> None:
    """Show how runs differ in their settings and their metrics."""
    from jaxrl.cli.comparison import print_comparison
    from jaxrl.pages.rendering import write_comparison
    from jaxrl.tools.comparison import compare as compare_runs

    comparison = compare_runs(runs)
    print_comparison(comparison)
    if html is not None:
        write_comparison(comparison, html)


@app.command()
def generate(
    context: typer.Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id or a model's folder, such as runs/dpo/model.")],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The user's turn.")],
    image: Annotated[list[str] | None, Option(metavar="FILE", help="An image for the prompt; may be repeated.")] = None,
    adapter: Annotated[str | None, Option(metavar="NAME", help="A LoRA adapter to add to the model.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="The most tokens in the answer; by default 128 for a decoder.")
    ] = None,
    temperature: Annotated[
        float, Option(min=0, metavar="X", help="Sample at this temperature; 0 takes the likeliest token.")
    ] = 0.0,
    top_k: Annotated[int, Option(min=0, metavar="N", help="Sample from this many tokens; 0 for all.")] = 0,
    top_p: Annotated[
        float, Option(min=0, max=1, metavar="X", help="Sample from the likeliest tokens of this mass.")
    ] = 1.0,
    min_p: Annotated[
        float, Option(min=0, max=1, metavar="X", help="Skip tokens below this share of the likeliest.")
    ] = 0.0,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="The seed for sampling.")] = 0,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    num_beams: Annotated[int | None, Option(min=1, metavar="N", help="Beams, for an encoder-decoder.")] = None,
    src_lang: Annotated[str | None, Option(metavar="CODE", help="The prompt's language, for mBART.")] = None,
    tgt_lang: Annotated[str | None, Option(metavar="CODE", help="The answer's language, for mBART.")] = None,
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help='Variables for the chat template, such as {"enable_thinking": false}.')
    ] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End the answer here; may be repeated.")] = None,
    best_of: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Sample this many answers, by default at temperature 1, and print the best."),
    ] = None,
    reward: Annotated[str | None, Option(metavar="MODEL", help="The reward model that ranks those answers.")] = None,
) -> None:
    """Print a model's answer to a prompt, as it is generated."""
    from jaxrl.devices import hosts, runtime
    from jaxrl.inference import best_of as ranking
    from jaxrl.inference import completions, generation, loading, options, reward_model, stop_strings

    # Before the weights load.
    if best_of or reward is not None:
        is_given = getattr(context.get_parameter_source("temperature"), "name", None) != "DEFAULT"
        temperature = temperature if is_given else 1.0
        ranking.check_options(best_of, reward, temperature, is_for_a_search=bool(num_beams or src_lang or tgt_lang))
    options.check_sampling(temperature, top_k, top_p, min_p)
    template_options = options.read_template_options(chat_template_kwargs)
    stops = stop_strings.read_stop_strings(stop)
    if not model:
        raise UserError("MODEL is empty. Give a hub id or a folder.")
    runtime.start_runtime()

    def show(text: str, end: str = "") -> None:
        if hosts.is_leader():
            print(plain(text), end=end, flush=True)

    if best_of and reward:
        reward_files = reward_model.open_reward_model(reward, "--reward", has_images=bool(image))
        new_tokens = max_new_tokens or generation.DEFAULT_NEW_TOKENS
        best = ranking.best_answer(
            loading.load_for_answers(model, adapter, has_images=bool(image)),
            reward_files,
            prompt,
            best_of,
            completions.Sampling(new_tokens, temperature, top_k, top_p, min_p),
            images=image or [],
            seed=seed,
            raw=raw,
            chat_template_kwargs=template_options,
            stops=stops,
        )
        show(best, end="\n")
        return
    generation.generate(
        loading.load_for_answers(model, adapter, has_images=bool(image)),
        [prompt],
        images=[image] if image else None,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        raw=raw,
        num_beams=num_beams,
        src_lang=src_lang,
        tgt_lang=tgt_lang,
        chat_template_kwargs=template_options,
        stop_strings=stops,
        on_text=show,
    )
    show("", end="\n")


@app.command()
def export(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder.")],
    output_dir: Annotated[
        str | None, Option(metavar="DIR", help="Write it here; by default in the run folder, named for its step.")
    ] = None,
    step: Annotated[int | None, Option(metavar="N", help="The checkpoint's step; by default the newest.")] = None,
    dtype: Annotated[Literal["float32", "bfloat16"], Option(help="bfloat16 rounds small updates away.")] = "float32",
    adapter_only: Annotated[bool, Option("--adapter-only", help="Write the LoRA adapter as a PEFT folder.")] = False,
    base: Annotated[str | None, Option(metavar="MODEL", help="The starting model, if it has moved.")] = None,
    push: Annotated[str | None, Option(metavar="REPO", help="Upload it to this repository on the hub.")] = None,
    public: Annotated[bool, Option("--public", help="Let everyone see that repository.")] = False,
) -> None:
    """Write a checkpoint as a Hugging Face folder.

    It prints the folder's path, or its URL on the hub.
    """
    from jaxrl.runs.export import export as export_run

    print(export_run(run, output_dir, step, dtype, adapter=adapter_only, base=base, push=push, public=public))


@app.command(cls=_TakesOverrides)
def plan(
    config: ConfigPath,
    tpu: Annotated[str, Option(metavar="NAME", help="A slice such as v5e-16, or v5e for the smallest that fits.")],
    overrides: Overrides = None,
    fit: Annotated[bool, Option("--fit", help="If it does not fit, search for overrides that do.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say whether a config fits a TPU slice, with no TPU.

    It compiles the run without its weights, and reports its memory, its disk and its use of the chips. It needs the
    tpu extra.
    """
    from jaxrl.cli.reports import print_plan
    from jaxrl.tools.plan.planner import plan as make_plan
    from jaxrl.training.config_file import load_config

    result = make_plan(load_config(config, overrides or ()), tpu, fit=fit)
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        print_plan(result)


@app.command()
def selfcheck(
    output_dir: Annotated[
        str | None, Option(metavar="DIR", help="A folder for scratch files that all hosts share.")
    ] = None,
    speed: Annotated[bool, Option("--speed", help="Time training and decoding instead, and print a table.")] = False,
) -> None:
    """Check that this machine computes right, or how fast.

    It compares the kernels with plain versions, takes a few steps, and resumes them. It downloads nothing.
    """
    from jaxrl.devices import hosts
    from jaxrl.tools.selfcheck import selfcheck as run_checks
    from jaxrl.tools.speed.table import speed_table

    if speed and output_dir is not None:
        raise UserError("--speed writes no files, so --output-dir has no effect. Leave it out.")
    lines = speed_table() if speed else (f"ok: {line}" for line in run_checks(output_dir))
    # The trial runs' own messages would bury the results, and name a model that is then deleted.
    with warnings_only():
        for line in lines:
            if hosts.is_leader():
                print(line, flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command: by default the one that started this process."""
    with as_a_command(owns_process=arguments is None):
        app(arguments, prog_name="jaxrl")
