import pytest


@pytest.fixture
def file(tmp_path):
    def file(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return file
