import pytest


@pytest.fixture
def file(tmp_path):
    def file(text):
        (tmp_path / "table.csv").write_text(text)
        return tmp_path / "table.csv"

    return file
