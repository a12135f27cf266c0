"""Indexed data, written by us and read by Megatron."""

import hdtrain.engine  # noqa: F401  (must precede Megatron)
from hdtrain.config.compose import compose
from hdtrain.data.indexed import Tokens, writing
from hdtrain.data.stage import StageData
from hdtrain.data.tokenizer import load_tokenizer


def write_indexed(prefix, documents, vocab):
    with writing(str(prefix), vocab) as writer:
        writer.write(map(Tokens, documents))
        writer.publish()


def megatron_reads(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(str(prefix))
    return [dataset[at].tolist() for at in range(len(dataset))]


def megatron_writes(prefix, documents, dtype):
    """Each document is a list of sequences."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for document in documents:
        builder.add_document([token for part in document for token in part], [len(part) for part in document])
    builder.finalize(f"{prefix}.idx")


def byte_tokens(texts):
    return [[*text.encode(), 256] for text in texts]


def stage_data(folder, *overrides, tokenizer=None):
    config = compose(["+stage=hd1", f"run.dir={folder}", "data.seq_len=16", *overrides])
    return StageData(config, tokenizer or load_tokenizer("bytes"))
