"""The tables of docs/guides/one-gpu.md, by the planner: python benchmarks/what_fits.py"""

from hdtrain.config.compose import compose
from hdtrain.planner.estimate import Estimator
from hdtrain.planner.hardware import CARDS, GIB

RUN = ["+stage=hd4", "data.seq_len=4096", "train.global_batch=32"]


def dense(layers: int, hidden: int, heads: int, ffn_hidden: int, tied_head: bool = False) -> list[str]:
    shape = {"layers": layers, "hidden": hidden, "heads": heads, "ffn_hidden": ffn_hidden, "tied_head": tied_head}
    return ["model=qwen3-8b", *(f"model.{key}={value}" for key, value in shape.items())]


MODELS = {
    "Qwen3-0.6B": dense(28, 1024, 16, 3072, tied_head=True),
    "Qwen3-1.7B": ["model=qwen3-1.7b"],
    "Qwen3-4B": dense(36, 2560, 32, 9728, tied_head=True),
    "Qwen3-8B": ["model=qwen3-8b"],
    "Qwen3-14B": dense(40, 5120, 40, 17408),
    "Qwen3-32B": dense(64, 5120, 64, 25600),
    "Qwen3-30B-A3B": ["model=qwen3-30b-a3b"],
}
MACHINES = [("rtx4090", 1), ("h100", 1), ("h100", 8)]
WAYS = [[], ["optim.offload=true"], ["lora.rank=16"], ["lora.rank=16", "optim.offload=true"]]
WAYS += [[*WAYS[-1], f"data.seq_len={length}"] for length in (2048, 1024)]


def first_that_fits(model: list[str], card: str, gpus: int) -> str:
    for way in WAYS:
        config = compose([*RUN, *model, *way])
        estimator = Estimator(config, CARDS[card], [config.data.seq_len])
        if fitting := estimator.fitting(gpus):
            best = estimator.recommended(fitting)
            degrees = ((name, getattr(best.config.parallel, name)) for name in ("tp", "pp", "vpp", "ep"))
            words = [*way, *(f"parallel.{name}={degree}" for name, degree in degrees if degree > 1)]
            if isinstance(split := best.config.parallel.split, list):
                words.append(f"'parallel.split={split}'".replace(" ", ""))
            if best.config.train.micro_batch:
                words.append(f"train.micro_batch={best.micro_batch}")
            sizes = f"{best.peak_memory / GIB:.0f} | {best.host_memory / GIB:.0f}"
            added = f"`{' '.join(words)}`" if words else ""
            return f"{added} | {sizes} | {config.step_tokens / best.seconds:,.0f}"
    return "Does not fit | | |"


if __name__ == "__main__":
    for card, gpus in MACHINES:
        print(f"\n{gpus} × {card}\n\n| Model | Add | GPU, GiB | Host, GiB | Tokens/s |\n|---|---|---:|---:|---:|")
        for name, model in MODELS.items():
            print(f"| {name} | {first_that_fits(model, card, gpus)} |")
