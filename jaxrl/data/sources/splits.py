"""Which part of a folder or a named dataset is meant, when the config does not say."""

from collections.abc import Collection

from jaxrl.errors import UserError

_PREFERRED = {"train": ("train", "training"), "eval": ("val", "validation", "valid", "eval", "dev", "test")}
SPLIT_NAMES = frozenset(name for names in _PREFERRED.values() for name in names)


def choose_split(dataset: str, role: str, splits: Collection[str]) -> str:
    """The first of the usual names for `role` that is among the dataset's `splits`."""
    if split := next((name for name in _PREFERRED[role] if name in splits), None):
        return split
    raise UserError(
        f"data.{role}: {dataset} has no {' or '.join(_PREFERRED[role])} split, only {', '.join(splits)}. "
        f"Name one, as in {role}: {{path: {dataset}, split: {next(iter(splits), 'NAME')}}}."
    )
