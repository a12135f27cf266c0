"""The shapes and layouts whose memory is compared with the plan: name → (GPUs, overrides)."""

TP4 = ("parallel=tp4", "data.seq_len=8192", "train.global_batch=512")
DENSE, MOE = ("model=qwen3-8b", *TP4), ("model=qwen3-30b-a3b", *TP4, "parallel.ep=8")
RECOMPUTED = "train.recompute=true"
ALONE = ("+stage=hd4", "data.seq_len=4096", RECOMPUTED, "optim.offload=true")
LORA = "lora.rank=16", "lora.train_head=false"
# With the most GiB that each may take.
ON_ONE_GPU = {
    "Qwen3-8B, hd4, offloaded": (72, ("model=qwen3-8b", *ALONE)),
    "Qwen3-8B, hd4, offloaded, LoRA": (42, ("model=qwen3-8b", *ALONE, *LORA)),
    "Qwen3-1.7B, hd4, offloaded, LoRA": (22, ("model=qwen3-1.7b", *ALONE, *LORA, "train.micro_batch=1")),
}
AT_4K = ("data.seq_len=4096", "train.global_batch=1024")
# These fit only with some recomputation.
SHORT_OF_MEMORY = {
    "Qwen3-8B, hd4, tp=2, 4K": (16, ("+stage=hd4", "model=qwen3-8b", *AT_4K, "parallel.tp=2")),
    "Qwen3-8B, hd4, tp=2, 8K": (16, ("+stage=hd4", "model=qwen3-8b", *AT_4K, "parallel.tp=2", "data.seq_len=8192")),
    "Qwen3-30B-A3B, hd4, ep=8, 4K": (64, ("+stage=hd4", "model=qwen3-30b-a3b", *AT_4K, "parallel.ep=8")),
    "Qwen3-8B, hd1, data-parallel, 4K": (16, ("+stage=hd1", "model=qwen3-8b", *AT_4K)),
}

SHAPES = {
    **SHORT_OF_MEMORY,
    **{name: (1, overrides) for name, (_, overrides) in ON_ONE_GPU.items()},
    "Qwen3-8B, hd4, tables alone": (1, ("model=qwen3-8b", *ALONE, "optim.frozen=[backbone,head]")),
    "Qwen3-30B-A3B, hd4, LoRA": (8, ("+stage=hd4", *MOE, RECOMPUTED, *LORA)),
    "Qwen3-8B, hd4, recomputed": (8, ("+stage=hd4", *DENSE, RECOMPUTED)),
    "Qwen3-8B, hd8, recomputed": (8, ("+stage=hd8", *DENSE, RECOMPUTED)),
    "Qwen3-8B, hd2": (8, ("+stage=hd2", *DENSE)),
    "Qwen3-8B, hd2, tp=1, 1K": (
        8,
        ("+stage=hd2", *DENSE, "parallel.tp=1", "data.seq_len=1024", "train.micro_batch=1", "train.recompute=false"),
    ),
    "Qwen3-8B, hd2, FP8": (8, ("+stage=hd2", *DENSE, "train.precision=fp8")),
    "Qwen3-8B, hd4, cp=4, 32K, recomputed": (
        32,
        ("+stage=hd4", *DENSE, RECOMPUTED, "parallel.cp=4", "data.seq_len=32768"),
    ),
    "Qwen3-30B-A3B, hd4, recomputed": (64, ("+stage=hd4", *MOE, RECOMPUTED)),
    "Qwen3-30B-A3B, hd2": (64, ("+stage=hd2", *MOE)),
    "WeLM-80B, hd4, recomputed": (256, ("+stage=hd4", "experiment=welm-80b", "parallel=tp4-pp4-ep8", RECOMPUTED)),
    "WeLM-80B, hd4, cp=64, 256K": (
        256,
        (
            *("+stage=hd4", "experiment=welm-80b", "data.seq_len=262144", "train.global_batch=32"),
            *("parallel.tp=2", "parallel.cp=64", "parallel.pp=2", "parallel.vpp=1", "parallel.ep=8"),
            *("train.attention=torch", "train.recompute=false"),
        ),
    ),
}
