"""Indexed data, written by us and read by Megatron, and the data of a stage."""

import numpy as np
import tokenizers

import hdtrain.distributed  # noqa: F401  (must precede Megatron)
from hdtrain.config.compose import compose
from hdtrain.data.chat.encoder import ChatEncoder
from hdtrain.data.indexed.writer import Tokens, writing
from hdtrain.data.loader.stage import StageData
from hdtrain.data.read.listing import Listing
from hdtrain.data.read.records import Reader
from hdtrain.data.tokenizer import Tokenizer, load_tokenizer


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


def with_semicolon(template):
    """The byte tokenizer, with `;` as one more special token: a short one to end a turn."""
    files = load_tokenizer("bytes").with_chat_template(template).files
    backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    backend.add_special_tokens([";"])
    return Tokenizer(files | {"tokenizer.json": backend.to_str().encode()})


def read_chats(path, template, kind=ChatEncoder):
    """Each example as text with ⟦what is learnt⟧, and the counts of what was dropped. `template` may be a tokenizer."""
    tokenizer = with_semicolon(template) if isinstance(template, str) else template
    encoder, reader, examples = kind(tokenizer, tokenizer.size), Reader(), []
    for ids, parts in encoder.encode(
        [each for file in Listing([str(path)]).files for each in encoder.read(file, reader)]
    ):
        texts = (b"".join(tokenizer.token_bytes[token] for token in part) for part in np.split(ids, np.cumsum(parts)))
        examples.append(
            "".join(f"⟦{text.decode()}⟧" if at % 2 and text else text.decode() for at, text in enumerate(texts))
        )
    return examples, dict(+reader.dropped)
