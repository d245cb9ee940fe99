"""Data in `gs://` folders, with the real client and a stand-in for the service."""

import json

import pytest

from tests.data.reading import fields_of

pytestmark = pytest.mark.usefixtures("bucket")


@pytest.mark.parametrize("path", ["d", "d/", "d/*", "d/*/*", "*/*", "d/sub.jsonl"])
def test_the_empty_objects_that_stand_for_folders_are_ignored(bucket, path):
    bucket.put("d/a.jsonl", json.dumps({"text": "a"}).encode())
    bucket.put("d/sub.jsonl/b.jsonl", json.dumps({"text": "b"}).encode())
    expected = fields_of(f"gs://bucket/{path}")
    for folder in ("d/", "d/sub.jsonl/", "d/empty/", "d/empty.csv/"):
        bucket.put(folder, b"")
    assert fields_of(f"gs://bucket/{path}") == expected != []
