import errno
import os

import pytest

from jaxrl.training.loggers.spool import Spool, SpoolReader


def test_long_lines_come_whole_and_what_a_full_disk_left_of_one_never_does(monkeypatch):
    def write_half(descriptor, data, offset, write=os.pwrite):
        write(descriptor, data[: len(data) // 2], offset)
        raise OSError(errno.ENOSPC, "full")

    spool, long = Spool(), "é\n" * 200_000
    with spool.file:
        reader = SpoolReader(spool.file.fileno())
        spool.append([long])
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", write_half)
            with pytest.raises(OSError, match="full"):
                spool.append(["lost" * 50])
        assert [reader.read(), reader.read()] == [[long], []]
        spool.append([1, 2])
        assert [reader.read(), reader.read()] == [[1, 2], []]
