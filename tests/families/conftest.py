import pytest

from tests.support.hf import write_documents


@pytest.fixture
def documents(tmp_path):
    return write_documents(tmp_path)
