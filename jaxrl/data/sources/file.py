"""A data file as bytes or as lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import IO, Any

from etils import epath

from jaxrl.data.records.limits import MAX_CHARACTERS, TOO_LONG
from jaxrl.data.sources.base import Broken
from jaxrl.errors import UserError
from jaxrl.storage import is_remote, reading

_HEAD_BYTES = 2**16
_BAD_BYTE = "\udcff"
_NOT_TEXT = re.compile(f"[\0{_BAD_BYTE}]")

# A bad byte is only marked, so that `File.check` can refuse it by its line. `surrogateescape` cannot do that in UTF-16.
codecs.register_error("jaxrl.mark", lambda error: (_BAD_BYTE, error.end))


def _sha256(file: Any) -> str:
    digest = hashlib.sha256()
    while block := file.read(2**17):
        digest.update(block)
    return digest.hexdigest()


class File:
    """A local file, a pipe or an object in a bucket, which can be read any number of times."""

    def __init__(self, path: epath.Path, name: str) -> None:
        """`name` is the path as the user wrote it."""
        self.path, self.name = path, name
        self.suffix = os.path.splitext(path.name.lower().removesuffix(".gz"))[1]

    @cached_property
    def _spooled(self) -> IO[bytes] | None:
        """The contents of a pipe, which cannot be read twice."""
        if is_remote(self.path) or os.path.isfile(self.path):
            return None
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with open(self.path, "rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
        return copy

    def _open_stored(self) -> IO[Any]:
        return open(os.dup(self._spooled.fileno()), "rb") if self._spooled else self.path.open("rb")

    @contextmanager
    def _stored(self) -> Iterator[Any]:
        try:
            with reading(self.name), self._open_stored() as file:
                file.seek(0)
                yield file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{self.name}: the gzip data is cut short or damaged ({error}). Copy it again.") from error
        except OSError as error:
            cause = "not found" if isinstance(error, FileNotFoundError) else error.strerror or error
            raise UserError(f"Cannot read {self.name} ({cause}). Check the file and its permissions.") from error

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The contents, unzipped."""
        with self._stored() as file, ExitStack() as stack:
            is_zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield stack.enter_context(gzip.GzipFile(fileobj=file)) if is_zipped else file

    def fingerprint(self) -> str | None:
        """The SHA-256 of the bytes as they are stored, or None for a pipe."""
        return None if self._spooled else self._stored_digest

    def digest(self) -> str:
        """The SHA-256 of the contents, unzipped, since gzip also stores when and how hard it packed them."""
        with self.open() as file:
            return _sha256(file) if isinstance(file, gzip.GzipFile) else self._stored_digest

    @cached_property
    def _stored_digest(self) -> str:
        with self._stored() as file:
            return _sha256(file)

    @cached_property
    def head(self) -> bytes:
        """The first bytes, unzipped."""
        with self.open() as file:
            return file.read(_HEAD_BYTES)

    @cached_property
    def opening(self) -> str:
        """The start of the text, with its own line ends."""
        return self._decoded(io.BytesIO(self.head), newline="").read()

    @contextmanager
    def text(self, newline: str | None = None) -> Iterator[IO[str]]:
        """Opens the contents as text in UTF-8, UTF-16 or UTF-32. `newline` is that of Python's `open`."""
        with self.open() as file, self._decoded(file, newline) as text:
            yield text

    def _decoded(self, contents: IO[bytes], newline: str | None) -> IO[str]:
        return io.TextIOWrapper(contents, json.detect_encoding(self.head), "jaxrl.mark", newline)

    def lines(self) -> Iterator[tuple[int, str | Broken]]:
        """Each line without its end. A stray carriage return ends none, unless the file has no other line ends."""
        end = "\r" if "\r" in self.opening and "\n" not in self.opening else "\n"
        with self.text(end) as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_CHARACTERS:
                    yield number, Broken(TOO_LONG)
                    while line and not line.endswith(end):
                        line = text.readline(MAX_CHARACTERS)
                else:
                    # Files that were joined end to end have a byte-order mark inside.
                    yield number, self.check(line) or line.strip("\n").rstrip("\r").lstrip("\ufeff")

    def check(self, text: str) -> Broken | None:
        """What is wrong with a piece of the text, if it has a NUL or a byte that could not be decoded."""
        if not _NOT_TEXT.search(text):
            return None
        if _BAD_BYTE not in text:
            return Broken("this holds a NUL character. Remove it, or if the file is in UTF-16, save it as UTF-8.")
        return Broken("this is not UTF-8, UTF-16 or UTF-32 text. Save the file as UTF-8.")
