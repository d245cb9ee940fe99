"""What a worker runs: `run.py MARKER CONFIG [OVERRIDE...]` or `run.py MARKER DRIVER.py [ARGUMENT...]`.

The file MARKER is made only when the work has finished. Status 0 alone may come from an `exit()` anywhere.
"""

import runpy
import sys
from pathlib import Path

from jaxrl.cli.process import as_a_command


def run_driver(path: str, arguments: list[str]) -> None:
    """Runs a program as `python PATH ARGUMENTS` would."""
    sys.argv = [path, *arguments]
    driver = Path(path).absolute()
    sys.path.insert(0, str(driver.parent))
    try:
        runpy.run_path(str(driver), run_name="__main__")
    except SystemExit as stop:
        # As in `sys.exit(main())`.
        if stop.code not in (None, 0):
            raise


def run_config(path: str, overrides: list[str]) -> None:
    from jaxrl.training.config_file import load_config
    from jaxrl.training.trainer import train

    train(load_config(path, overrides))


def main() -> None:
    marker, program, *arguments = sys.argv[1:]
    with as_a_command(owns_process=True):
        if program.endswith(".py"):
            run_driver(program, arguments)
        else:
            run_config(program, arguments)
    Path(marker).touch()


if __name__ == "__main__":
    # Otherwise the files beside this one would hide the user's modules of the same names.
    sys.path.remove(str(Path(__file__).resolve().parent))
    main()
