"""The whole configuration, with types and defaults. Lengths and budgets count tokens, never rows."""

import math
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from hdtrain.config.benchmarks import EvalConfig
from hdtrain.config.cluster import ClusterConfig
from hdtrain.config.data import DataConfig
from hdtrain.config.durability import CheckpointConfig, FailuresConfig
from hdtrain.config.fields import choice, fraction, from_zero, path_or_url, verbatim
from hdtrain.config.kernels import ATTENTION, SWITCH
from hdtrain.config.lora import LoRAConfig
from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.config.objectives import DistillConfig, DPOConfig
from hdtrain.config.resume_rules import Fixed, Incidental, PerStage
from hdtrain.config.tracking import TensorBoardConfig, WandbConfig


@dataclass
class StageConfig:
    name: str = ""  # of the stage's folder
    streams: Fixed[int] = 1  # n
    keep_streams: bool = False  # train at the n of init.checkpoint, whatever `streams` says
    tokens: float = from_zero(0)  # the stage's budget; a float, so that 1e9 can be typed
    lr_factor: float = from_zero(1.0)  # on optim.base_lr
    extend_context: bool = False  # stretch the RoPE of init.checkpoint from its own context to data.seq_len


@dataclass
class TrainConfig:
    steps: int | None = from_zero(None)  # of each stage; replaces any other budget
    progressive: bool = True  # run the stages before the target too
    global_batch: int = 8  # sequences in a step
    micro_batch: Incidental[int | None] = None  # sequences in a pass; None is 4,096 rows or more, and 1 in a pipeline
    seed: int = from_zero(1234)  # of the initial weights and the data order
    precision: str = choice("auto", "fp32", "bf16", "fp8")  # auto is bf16 on CUDA, fp32 on a CPU
    recompute: Incidental[bool | str] = choice("auto", True, False)  # all layers, none, or what a GPU has no room for
    attention: Incidental[str] = choice(*ATTENTION)  # the kernel
    transformer_engine: Incidental[str] = choice(*SWITCH)  # for linears, norms, RoPE and experts
    fuse: Incidental[str] = choice(*SWITCH)  # compile the element-wise functions; auto is on for CUDA
    startup_check: Incidental[bool] = True  # on CUDA, compare the kernels with a reference before each stage
    peak_tflops: Incidental[float | None] = None  # of one device, for MFU; None is the data sheet's, or else measured
    profile_step: Incidental[int | None] = None  # the step to trace with torch's profiler
    table_noise: float = from_zero(0.0)  # on copied embedding tables at an expansion, in units of a table's deviation
    valid_every: Incidental[int] = from_zero(200)  # steps; 0 validates only at a stage's end
    log_every: Incidental[int] = 10  # steps between log lines
    tokens: Incidental[float | None] = None  # a budget for the whole chain, shared out over its stages
    epochs: Incidental[float | None] = None  # the same in passes over data.train
    objective: PerStage[str] = verbatim("next_token")  # or distill, dpo, or your own as FILE.py:CLASS or MODULE:CLASS
    reference: str | None = path_or_url()  # the reference model of DPO and the like; None is init.checkpoint
    callbacks: Incidental[list[str]] = field(default_factory=list)  # each as FILE.py:CLASS or MODULE:CLASS


@dataclass
class OptimConfig:
    lr: float | None = from_zero(None)  # the peak learning rate; None is base_lr × stage.lr_factor
    base_lr: float = from_zero(3e-4)  # comes with the preset or the checkpoint
    schedule: str = choice("cosine", "wsd")  # wsd is warm-up, stable, then linear decay
    schedule_over: Fixed[str] = choice("chain", "stage")  # one schedule for all of a command's stages, or one for each
    warmup: float = fraction(0.05)  # share of the schedule
    warmup_steps: int | None = from_zero(None)  # replaces optim.warmup
    decay: float = fraction(0.2)  # share of the schedule, for wsd
    final_lr_factor: float = fraction(0.1)  # the last learning rate over the peak
    beta1: float = fraction(0.9, below_one=True)  # of AdamW
    beta2: float = fraction(0.95, below_one=True)  # of AdamW
    eps: float = 1e-8  # of AdamW
    weight_decay: float = from_zero(0.1)  # none on norms and biases
    clip: float = from_zero(1.0)  # the largest gradient norm; 0 is no clipping
    z_loss: float = from_zero(0.0)  # coefficient of the squared log of the softmax's normaliser
    table_lr_factor: float = from_zero(1.0)  # on the learning rate of the embedding tables
    table_weight_decay: float | None = from_zero(None)  # None is optim.weight_decay
    frozen: list[str] = field(default_factory=list)  # parts such as embeddings or backbone: see guides/training.md
    frozen_steps: int | None = from_zero(None)  # they thaw after so many steps of the stage; None is never
    name: PerStage[str] = verbatim("adamw")  # or muon for the layers' matrices, or your FILE.py:CLASS or MODULE:CLASS
    muon_momentum: float = fraction(0.95, below_one=True)  # with Nesterov's look-ahead
    muon_scale: str = choice("match_rms_adamw", "original")  # torch's adjust_lr_fn; the first suits AdamW's optim.lr
    offload: Incidental[bool] = False  # keep master weights and optimizer state in host memory


@dataclass
class ParallelConfig:
    tp: int = 1  # tensor-parallel ranks
    pp: int = 1  # pipeline ranks
    vpp: int = 1  # chunks on each pipeline rank
    ep: int = 1  # expert-parallel ranks
    etp: int | None = None  # ranks that share one expert; None is 1 with expert parallelism, else tp
    split: Any = "balanced"  # balanced, even, or the number of layers in each pipeline chunk
    overlap: str = choice(*SWITCH)  # of communication with computation; auto is on for several GPUs
    timeout_minutes: float = 30.0  # how long a rank waits for the others
    cp: int = 1  # context-parallel ranks, which share each sequence

    @property
    def expert_tp(self) -> int:
        return self.etp or (1 if self.ep > 1 else self.tp)

    def tokens_per_rank(self, seq_len: int) -> int:
        """Of one sequence. A context-parallel rank has two equal chunks, so the sequence may get padding."""
        unit = math.lcm(2, self.tp)
        return seq_len if self.cp == 1 else unit * -(-seq_len // (unit * self.cp))


@dataclass
class RunConfig:
    dir: str = verbatim("runs/default")  # holds a folder for each stage
    until: str | None = None  # ends the command after this stage; budgets and the schedule stay the whole chain's


@dataclass
class InitConfig:
    checkpoint: str | None = path_or_url()  # the trained model to start from; None is from scratch


@dataclass
class ChainConfig:
    """What hdtrain has worked out for the stage's chain. A checkpoint stores it, and no key sets it."""

    steps: dict[str, int] = field(default_factory=dict)  # stage name → its steps, in the chain's order
    tokens: dict[str, float] = field(default_factory=dict)  # stage name → the tokens of those steps
    budget: float | None = from_zero(None)  # the tokens that were shared out over them
    defaults: dict[str, Any] = field(default_factory=dict)  # what a later command takes for keys that it leaves open
    first_new_token: int | None = None  # of those that data.tokenizer has added, up to this stage


@dataclass
class Config:
    run: RunConfig = field(default_factory=RunConfig)
    init: Fixed[InitConfig] = field(default_factory=InitConfig)
    stage: StageConfig = field(default_factory=StageConfig)
    model: Fixed[ModelConfig] = field(default_factory=ModelConfig)
    hd: PerStage[HDConfig] = field(default_factory=HDConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: Incidental[ParallelConfig] = field(default_factory=ParallelConfig)
    checkpoint: Incidental[CheckpointConfig] = field(default_factory=CheckpointConfig)
    failures: Incidental[FailuresConfig] = field(default_factory=FailuresConfig)
    eval: Incidental[EvalConfig] = field(default_factory=EvalConfig)
    wandb: Incidental[WandbConfig] = field(default_factory=WandbConfig)
    tensorboard: Incidental[TensorBoardConfig] = field(default_factory=TensorBoardConfig)
    cluster: Incidental[ClusterConfig] = field(default_factory=ClusterConfig)
    stages: dict[str, Any] = field(default_factory=dict)  # stage name → keys that hold for that stage alone
    distill: DistillConfig = field(default_factory=DistillConfig)
    dpo: DPOConfig = field(default_factory=DPOConfig)
    custom: dict[str, Any] = field(default_factory=dict)  # name → value, for your own classes to read
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    chain: ChainConfig = field(default_factory=ChainConfig)

    @property
    def is_tuning(self) -> bool:
        """Whether the stage adapts a trained model, and is no part of its pretraining."""
        return self.init.checkpoint is not None and (self.stage.keep_streams or self.data.has_examples)

    @property
    def step_tokens(self) -> int:
        return self.train.global_batch * self.data.seq_len

    @property
    def steps(self) -> int:
        return self.train.steps if self.train.steps is not None else -(-int(self.stage.tokens) // self.step_tokens)

    @property
    def chain_steps(self) -> int:
        return self.steps + sum(steps for name, steps in self.chain.steps.items() if name != self.stage.name)

    @property
    def schedule_steps(self) -> int:
        return self.chain_steps if self.optim.schedule_over == "chain" else self.steps

    @property
    def schedule_offset(self) -> int:
        """The steps of the schedule that earlier stages take."""
        earlier = takewhile(lambda name: name != self.stage.name, self.chain.steps)
        return sum(map(self.chain.steps.__getitem__, earlier)) if self.optim.schedule_over == "chain" else 0

    @property
    def warmup_steps(self) -> int:
        given = self.optim.warmup_steps
        return math.ceil(round(self.optim.warmup * self.schedule_steps, 6)) if given is None else given

    @property
    def peak_lr(self) -> float:
        return self.optim.lr if self.optim.lr is not None else self.optim.base_lr * self.stage.lr_factor
