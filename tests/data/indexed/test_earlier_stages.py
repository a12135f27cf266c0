"""A stage that release 8af08a6 began on conversations or pairs."""

import hashlib
import json

import pytest

from hdtrain.config.compose import compose
from hdtrain.data.indexed.migrations import WHOLE_RECORDS
from hdtrain.data.indexed.writer import Metadata, Tokens, writing
from hdtrain.data.loader.stage import StageData
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.errors import UserError
from tests.support.chats import BYTE_TEMPLATE
from tests.support.commands import write_jsonl


@pytest.mark.parametrize(
    ("kind", "parts", "kept"), [(["chat"], [3, 40], [20]), (["pairs", "chat"], [3, 2, 3, 40], [5, 15])]
)
def test_it_keeps_its_tokens_and_its_cuts_and_no_new_stage_gets_them(kind, parts, kept, tmp_path):
    answers = {"chosen": "a", "rejected": "b"} if "pairs" in kind else {"completion": "a"}
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q"} | answers])
    keys = f"data.train={path}", f"data.{kind[0]}=true", "data.seq_len=20", f"data.cache_dir={tmp_path}"
    config = compose(["+stage=hd1", f"run.dir={tmp_path}/run", *keys])
    tokenizer, status = load_tokenizer("bytes").with_chat_template(BYTE_TEMPLATE), path.stat()
    # The name that that release gave its cache.
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    recipe = [*kind, BYTE_TEMPLATE, BYTE_TEMPLATE, tokenizer.named_tokens, config.model.vocab]
    key = json.dumps([[1, 3, False, True], [stamp], tokenizer.fingerprint, recipe])
    prefix = tmp_path / hashlib.sha256(key.encode()).hexdigest()[:16]
    with writing(str(prefix), config.model.vocab) as writer:
        writer.write([Tokens([7] * sum(parts), parts)])
        writer.publish()
    earlier = [Metadata.read(str(prefix)).fingerprint]

    resumed, new = (StageData(config, tokenizer, each).blend({}) for each in (earlier, ()))
    (sample,) = resumed.take(1)
    assert sample.tokens.tolist() == [7] * 20 and sample.document_lengths == kept
    assert 7 not in new.take(1)[0].tokens
    assert new.position()[WHOLE_RECORDS] and not resumed.position()[WHOLE_RECORDS]

    prefix.with_suffix(".idx").unlink()
    with pytest.raises(UserError, match="now gives other tokens"):
        StageData(config, tokenizer, earlier)
