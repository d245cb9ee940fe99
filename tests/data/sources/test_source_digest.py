"""What a stored run remembers of its data: all that the user gave, and nothing of how it was read."""

import gzip
import hashlib
from datetime import date
from fractions import Fraction

import numpy as np
from PIL import Image

from jaxrl.data.example import Example
from jaxrl.data.records.record import ImageInfo
from jaxrl.data.sources import open_rows
from jaxrl.data.sources.digests import hashed_into
from jaxrl.data.store.cache import uncached
from jaxrl.data.store.report import FileReport
from tests import tiny

LINE = b'{"prompt": "p", "chosen": "c", "rejected": "r"}\n'


def test_it_does_not_depend_on_the_place_the_compression_the_cache_or_the_tokens(read, tmp_path):
    path = tiny.write_lines(
        tmp_path / "a.jsonl", [*tiny.text_pairs(8), {"prompt": "p", "chosen": None, "rejected": ""}]
    )
    (moved := tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    datasets = [read(path), read(path), read(moved), read(path, max_length=9), read(path, eval_fraction=0.3)]
    assert {(dataset.source_digest, dataset.records_read) for dataset in datasets} == {(read.eval.source_digest, 9)}
    assert datasets[0].digest != datasets[3].digest


def test_it_changes_with_an_edit_the_order_a_weight_or_the_columns(read, tmp_path):
    first, second = (tiny.write_lines(tmp_path / f"{n}.jsonl", tiny.text_pairs(3, seed=n)) for n in range(2))
    datasets = [read([first, second]), read([second, first])]
    datasets += [read([{"path": first, "weight": 1}, {"path": second, "weight": weight}]) for weight in (1, 2)]
    datasets.append(read([first, second], columns={"chosen": "rejected", "rejected": "chosen"}))
    second.write_text(second.read_text().replace("?", "!", 1))
    datasets.append(read([first, second]))
    assert len({dataset.source_digest for dataset in datasets}) == len(datasets)


def test_a_files_digest_is_that_of_the_stored_format(read, tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(LINE)
    records = hashlib.sha256(hashlib.sha256(LINE).hexdigest().encode()).digest()
    source = hashlib.sha256(records + hashlib.sha256().digest()).hexdigest()
    assert read(path).source_digest == hashlib.sha256(f'[["{source}", null, {{}}]]'.encode()).hexdigest()


def test_rows_count_by_their_values_whatever_objects_they_hold():
    def digest(*rows):
        found = hashlib.sha256()
        assert len(list(hashed_into(found, open_rows(iter(rows))))) == len(rows)
        return found.hexdigest()

    def values():
        odd = [2**70, "\ud800", b"\xff", {(1, 2): 3}, {"a", "b"}, Fraction(1, 3), date(2026, 1, 2), np.float32(0.1)]
        return [*odd, np.arange(3), np.array([{"a": 1}]), object(), Image.new("L", (1, 1)), "1", 1, None]

    first, again = ([digest({"x": value}) for value in values()] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(first)
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1}) != digest({"a": 1}, {"b": 2})


def test_an_image_counts_by_its_contents_alone():
    def digest(picture):
        def write(writer):
            writer.add(Example(np.ones(1, np.int32), images=(picture,)), 0, 1, 1, 0)
            return writer.finish([FileReport("a", "line")], [None], [])

        return uncached(write).source_digest

    cat = ImageInfo("cat.png", "digest", 4, 3)
    assert digest(cat) == digest(cat._replace(path="moved.png", tiling=1)) != digest(cat._replace(digest="other"))
