import io

import pytest

from tests.archive.models import compile_everything


@pytest.fixture(scope="package")
def content():
    """The bytes of a saved `Everything` that has never been called."""
    file = io.BytesIO()
    compile_everything().save(file)
    return file.getvalue()


@pytest.fixture
def saved(content, tmp_path):
    path = tmp_path / "model.stretto"
    path.write_bytes(content)
    return path
