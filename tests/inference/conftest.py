import pytest


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    """Small tokenizers by family, each saved in the folder that is its `name_or_path`."""
    from tests.inference.families import build

    return build(tmp_path_factory.mktemp("tokenizers"))
