import pytest


@pytest.fixture
def save(tmp_path):
    def save(name, contents):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return save
