"""What each worker of the rehearsal runs: `PORT CONFIG [OVERRIDE...]`, on a CPU, along the TPU's code path."""

import dataclasses
import os
import sys

EVALUATION_BEGINS, EVALUATION_ENDS = "An evaluation begins.", "The evaluation has ended."


def take_the_tpus_path():
    """A model gets the TPU's defaults, with the Pallas kernel in its interpreter."""
    from jaxrl.hub.pretrained import Pretrained

    model_for = Pretrained.model

    def model(self, platform, *arguments):
        model = dataclasses.replace(model_for(self, "tpu", *arguments), kernel="interpreted")
        print(f"Code path: {model.dtype}, remat {model.remat}, kernel {model.kernel}.")
        return model

    Pretrained.model = model


def announce_evaluations():
    """Tells the rehearsal when to preempt the run, and whether the evaluation was cut short."""
    from jaxrl.training.evaluation import evaluator

    score_dataset = evaluator.score_dataset

    def announced(*arguments, **options):
        print(EVALUATION_BEGINS)
        scores = score_dataset(*arguments, **options)
        print(EVALUATION_ENDS)
        return scores

    evaluator.score_dataset = announced


def have_no_credentials():
    """With credentials Orbax would call the Storage Control API, which no variable redirects."""
    import google.auth

    def default(*_, **__):
        raise google.auth.exceptions.DefaultCredentialsError("The rehearsal has no credentials.")

    google.auth.default = default


def main(port, config, *overrides):
    have_no_credentials()
    take_the_tpus_path()
    announce_evaluations()
    import jax

    import jaxrl
    from jaxrl.training.config_file import load_config

    print(f"Stack: Python {sys.version.split()[0]}, jax {jax.__version__}.")
    worker = os.environ["HOSTNAME"].rpartition("-")[2]
    hosts = f"distributed={{coordinator_address: '127.0.0.1:{port}', num_processes: 2, process_id: {worker}}}"
    jaxrl.train(load_config(config, [*overrides, hosts]))


if __name__ == "__main__":
    main(*sys.argv[1:])
