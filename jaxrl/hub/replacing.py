"""Writing an export where there is one already: the new one is made beside it, and then moved into its place.

Only the leader calls these. Once the new export has its config it is whole, and the config moves last. So whatever
is cut short, one of the two is whole, or else the next `prepare` finishes the move.
"""

import shutil
from contextlib import suppress

from etils import epath

from jaxrl.devices.hosts import leader_logger
from jaxrl.errors import RunError
from jaxrl.hub.card import is_unedited
from jaxrl.hub.folder import (
    CARD,
    CONFIGS,
    STAGING,
    TEMPLATES,
    has_config_and_weights,
    is_exported,
    is_finished,
    is_weights,
    names_in,
    remove_files,
)
from jaxrl.storage import is_remote, list_folder, move_file, publish_bytes, reading, remove_file, writing

logger = leader_logger(__name__)


def prepare(folder: epath.Path) -> bool:
    """Clears up after an earlier attempt. Returns whether the folder holds an export, so that `STAGING` is needed."""
    if STAGING in list_folder(folder):
        if is_finished(folder / STAGING):
            install(folder)
        else:
            _remove_staging(folder)
    return has_config_and_weights(folder)


def install(folder: epath.Path) -> None:
    """Moves the export in `STAGING` into `folder`, or the rest of it. This needs no more room on the disk."""
    staging = folder / STAGING
    # The weights move first, so while they are all there, no file in the folder is new.
    if has_config_and_weights(staging):
        remove_files(folder, is_exported)
    names = [name for name in names_in(staging) if name != TEMPLATES]
    for name in sorted(names, key=lambda name: (name in CONFIGS, not is_weights(name))):
        if name == CARD and _keeps_its_card(folder):
            remove_file(staging / name)
        else:
            move_file(staging / name, folder / name)
    _remove_staging(folder)


def give_up(folder: epath.Path) -> None:
    """Frees the disk of a new export that failed. A bucket may be down, and is left to the next `prepare`."""
    if not is_remote(folder):
        with suppress(RunError):
            _remove_staging(folder)


def write_card(folder: epath.Path, card: bytes) -> None:
    """Writes `README.md`, unless the one that is there is a person's."""
    if not _keeps_its_card(folder):
        publish_bytes(folder / CARD, card)


def _keeps_its_card(folder: epath.Path) -> bool:
    """Whether a person has written or edited the folder's card, which is then warned of."""
    if CARD not in list_folder(folder):
        return False
    with suppress(OSError), reading(folder):
        if is_unedited((folder / CARD).read_bytes()):
            return False
    logger.warning(
        f"{folder / CARD} was written or edited by hand, so it is kept, and may describe earlier weights. "
        "`jaxrl export` writes a folder with a new card."
    )
    return True


def _remove_staging(folder: epath.Path) -> None:
    staging = folder / STAGING
    # The config goes first, so that the rest is never taken for an export that is half moved.
    remove_files(staging, lambda name: name != TEMPLATES)
    if not is_remote(folder):
        with writing(staging), suppress(FileNotFoundError):
            shutil.rmtree(staging)
