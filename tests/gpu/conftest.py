import pytest


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory, corpus):
    """The folder that `two_ranks.py` fills, with the release of Transformer Engine that goes with this Megatron."""
    from hdtrain.engine.versions import VERSION
    from tests.kernels.sources import TRANSFORMER_ENGINES, fetched
    from tests.support.commands import torchrun

    folder, release = tmp_path_factory.mktemp("two-ranks"), TRANSFORMER_ENGINES[VERSION > (0, 16)]
    torchrun(2, "-m", "tests.gpu.two_ranks", fetched(release), release.partition("==")[2], folder, corpus)
    return folder
