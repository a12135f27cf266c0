"""The commands of docs/getting-started.md, as a shell reads them, on a tiny model."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

from hdtrain.checkpoint.manifest import checkpoints
from hdtrain.data.tokenizer import load_tokenizer
from tests.support.chats import BYTE_TEMPLATE
from tests.support.commands import ROOT, hdtrain, metrics, saved_tensors, torchrun_command, write_corpus, write_jsonl
from tests.support.hf import modules_in, save_random_model

MODEL = "HuggingFaceTB/SmolLM2-135M"
# Each command is written down, a word on a line, and not run.
RECORDERS = "".join(f'{name}() {{ printf "%s\\n" {name} "$@" ""; }}\n' for name in ("hdtrain", "torchrun", "curl"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def write_inputs():
    save_random_model(Path("base"), "llama", vocab_size=257, num_hidden_layers=2, max_position_embeddings=256)
    for folder in map(Path, ("base", "base-Instruct")):
        load_tokenizer("bytes").save(folder)
    Path("base-Instruct/chat_template.jinja").write_text(BYTE_TEMPLATE)
    for folder in ("domain", "replay", "tasks"):
        Path(folder).mkdir()
    write_corpus(Path("domain/text.jsonl"))
    write_jsonl(Path("replay/text.jsonl"), [{"text": f"{at} and {at} make {2 * at}. " * 8} for at in range(300)])
    Path("tokens.txt").write_text("harbour\nledger\n")
    Path("tasks/domain.yaml").write_text(*blocks("guides/monitoring.md", "yaml"))
    write_jsonl(Path("tasks/domain.jsonl"), [{"question": "She opened the", "choices": ["ledger", "sky"], "answer": 0}])


@pytest.mark.long
def test_the_path_ends_in_a_report_and_an_averaged_export_that_transformers_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    write_inputs()
    script = RECORDERS + "".join(blocks("getting-started.md", "bash")).replace(MODEL, "base")
    recorded = subprocess.check_output(["bash", "-euc", script], text=True)
    *commands, serve, curl = (lines.split("\n") for lines in recorded.strip().split("\n\n"))
    assert (serve, curl[0]) == (["hdtrain", "serve", "smol-chat"], "curl")  # tests/serving has those
    for program, *arguments in commands:
        if program == "torchrun":
            assert arguments[:2] == ["--nproc-per-node", "8"]
            subprocess.run(torchrun_command(1, ROOT / arguments[2], *arguments[3:]), check=True)
        else:
            hdtrain(*arguments)

    logged = {"valid_loss/domain", "valid_loss/replay", "eval/domain/acc"}
    assert logged <= json.loads(Path("runs/smol/hd2/expansion.json").read_text())["before"].keys()
    ours, baseline = (metrics(Path("runs", stage))[-1] for stage in ("smol/hd4", "baseline/hd1"))
    assert logged <= ours.keys() & baseline.keys() and ours["total_tokens"] == baseline["total_tokens"]
    assert "The two are matched" in Path("report.html").read_text()

    with modules_in(tmp_path):
        exec(*blocks("getting-started.md", "python"), loaded := {})
    assert loaded["tokenizer"].tokenize(" ledger") == [" ledger"]
    last = [saved_tensors(folder)["embedding.0"] for folder in checkpoints(Path("runs/smol/hd4"))[-3:]]
    torch.testing.assert_close(loaded["model"].get_input_embeddings().weight, torch.stack(last).mean(0))
    assert not torch.allclose(last[0], last[2], atol=1e-4) and len(last[0]) == len(loaded["tokenizer"]) == 261
    card = ModelCard.load("smol-domain/README.md")
    assert "domain" in card.text and str(tmp_path) not in card.content
    assert Path("smol-chat/config.json").exists()
