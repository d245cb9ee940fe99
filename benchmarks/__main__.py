"""Times jaxrl and its peers in float32 on the CPU, each in turn in its own process. Use an idle machine."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import data, distill, dpo, families, grpo, kto, plm, reward, seq2seq, start, tpu, vision
from benchmarks.harness import Case, Options
from benchmarks.report import Report


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1.")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    cores = os.cpu_count() or 1
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="the cases to run, by default all; or `tpu` alone, for full rows")
    add("--list", action="store_true", help="name the cases, and run none")
    add("--steps", type=positive, default=3, metavar="N", help="timed steps or samples, after the warm-up")
    # Torch is sometimes faster on half the cores, so the peer gets to try both.
    threads = sorted({cores, max(cores // 2, 1)}, reverse=True)
    add("--threads", type=positive, nargs="+", default=threads, metavar="N", help="the thread counts that torch tries")
    add("--data", type=Path, metavar="DIR", help="a folder that holds qa_feedback/, gsm8k/, ntrex_en_ro/ and photos/")
    add("--tunix-python", metavar="PATH", help="an interpreter that has google-tunix, which needs Python 3.12")
    add(
        "--baseline",
        type=Path,
        metavar="DIR",
        help="another checkout of jaxrl, to time in DPO, GRPO and seq2seq",
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama model with SmolLM2's tokenizer")
    add("--pairs", type=positive, default=20_000, metavar="N", help="the pairs that the data cases prepare")
    add("--output", type=Path, metavar="FILE", help="keep the results as JSON, for `python -m benchmarks.publish`")
    return parser


def all_cases(options: Options) -> dict[str, Case]:
    modules = dpo, kto, reward, families, grpo, distill, seq2seq, start, vision, plm, data
    return {case.name: case for module in modules for case in module.cases(options)}


def main() -> None:
    parser = make_parser()
    given = parser.parse_args()
    if given.data and not given.data.is_dir():
        parser.error(f"--data {given.data} is not a folder.")
    if given.output and not given.output.parent.is_dir():
        parser.error(f"--output {given.output} is not in a folder that exists.")
    if given.baseline and not (given.baseline / "jaxrl" / "__init__.py").is_file():
        parser.error(f"--baseline {given.baseline} is not a checkout of jaxrl.")
    options = Options(
        given.steps, given.threads, given.model, given.data, given.tunix_python, given.pairs, given.baseline
    )
    if given.names == ["tpu"]:
        if not given.data:
            parser.error("tpu needs --data DIR, with qa_feedback/, pandalm/ and gsm8k/.")
        os.environ["JAX_PLATFORMS"] = "cpu"
        for line in tpu.slots_table(options):
            print(line, flush=True)
        return
    cases = all_cases(options)
    if unknown := [name for name in given.names if name not in cases]:
        parser.error(f"there is no case {unknown[0]!r}. Choose from: {', '.join(cases)}.")
    chosen = [cases[name] for name in given.names or cases]
    if given.list:
        print("\n".join(f"{case.name:21}{case.title}" for case in chosen))
        return
    report = Report()
    try:
        for case in chosen:
            report.run(case)
            if given.output:
                report.results.save(given.output)
    finally:
        print(report.results.markdown())
    sys.exit(report.failed)


if __name__ == "__main__":
    main()
