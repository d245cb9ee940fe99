"""Which files are the two sides of line-aligned text: `.source` and `.target`, or the codes of two languages."""

import os
import re
from dataclasses import dataclass
from typing import Any

from jaxrl.data.sources.file import File


@dataclass(frozen=True)
class Sides:
    """The endings that each side's file may have, such as `en` in `train.en.gz`."""

    source: tuple[str, ...]
    target: tuple[str, ...]

    @classmethod
    def of_languages(cls, source: str | None, target: str | None) -> "Sides | None":
        """The endings for two languages' codes, or None unless they are two. mBART's `en_XX` also finds `en`."""
        if not source or not target or source == target:
            return None
        return cls((source, source.partition("_")[0]), (target, target.partition("_")[0]))

    def stem(self, name: str) -> str | None:
        """What both sides' names begin with, if this is one of them."""
        found = self._split(name)
        return found[1] if found else None

    def files(self, either: File) -> list[File]:
        """The source's file and the target's, of which one is `either` and the other may not exist."""
        found = self._split(either.name)
        assert found
        stem, own, packing = found.groups()

        def side(endings: tuple[str, ...]) -> File:
            if own.lower() in map(str.lower, endings):
                return either
            endings = tuple(ending.upper() if own.isupper() else ending for ending in endings)
            names = [f"{stem}.{ending}{rest}" for ending in endings for rest in (packing, "", ".gz")]
            files = [File(either.path.with_name(os.path.basename(name)), name) for name in names]
            return next((file for file in files if file.path.exists()), files[0])

        return [side(self.source), side(self.target)]

    def record(self, source: str, target: str) -> dict[str, Any]:
        """The fields of one pair of lines."""
        if self == SOURCE_AND_TARGET:
            return {"source": source, "target": target}
        return {"translation": {self.source[0]: source, self.target[0]: target}}

    def _split(self, name: str) -> re.Match[str] | None:
        endings = "|".join(map(re.escape, self.source + self.target))
        return re.fullmatch(rf"(.*)\.({endings})((?:\.txt)?(?:\.gz)?)", name, re.IGNORECASE | re.DOTALL)


SOURCE_AND_TARGET = Sides(("source",), ("target",))
