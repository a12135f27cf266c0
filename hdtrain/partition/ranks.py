"""Whether a parallel layout can work, and if not, the nearest that can."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from hdtrain.config.schema import Config, ParallelConfig
from hdtrain.errors import UserError
from hdtrain.spec.layer import LayerParts, layer_parts

AUTO_MICRO_BATCH_ROWS = 4096
MOST_MICRO_BATCH_ROWS = 65536
FEWEST_CONTEXT_TOKENS = 4096  # of a sequence on one rank, in the layouts that are proposed
_DEGREES = ("tp", "cp", "pp", "vpp", "ep")


def divisors(number: int) -> list[int]:
    small = [value for value in range(1, math.isqrt(number) + 1) if number % value == 0]
    return sorted({*small, *(number // value for value in small)})


def data_parallel_size(parallel: ParallelConfig, ranks: int) -> int:
    return ranks // (parallel.tp * parallel.cp * parallel.pp)


def micro_batch_size(config: Config, ranks: int) -> int:
    """The default is that of a CPU, and the least of a GPU."""
    return config.train.micro_batch or max(_default_micro_batches(config, ranks, AUTO_MICRO_BATCH_ROWS), default=1)


def larger_micro_batches(config: Config, ranks: int) -> list[int]:
    """The sizes to which the default may grow, ascending."""
    least = micro_batch_size(config, ranks)
    return [size for size in _default_micro_batches(config, ranks, MOST_MICRO_BATCH_ROWS) if size > least]


def _default_micro_batches(config: Config, ranks: int, most_rows: int) -> list[int]:
    if config.train.micro_batch or config.parallel.pp > 1:
        return []
    rows = config.stage.streams * config.parallel.tokens_per_rank(config.data.seq_len)
    per_rank = max(1, config.train.global_batch // data_parallel_size(config.parallel, ranks))
    return [size for size in divisors(per_rank) if size * rows <= most_rows]


def clashes(config: Config, ranks: int, layers: Sequence[LayerParts] = ()) -> Iterator[str]:
    """Every reason why the layout cannot work on `ranks` ranks. A search gives the model's `layers`, to save time."""
    model, moe, parallel = config.model, config.model.moe, config.parallel
    tp, cp, pp, vpp, ep, etp = (getattr(parallel, name) for name in (*_DEGREES, "expert_tp"))

    split_by_tp = {"data.seq_len": config.data.seq_len}
    for parts in dict.fromkeys(layers or layer_parts(model)):
        split_by_tp |= parts.mixer.split_sizes() | parts.feed_forward.split_sizes()
    yield from (f"parallel.tp={tp} does not divide {key} ({size})" for key, size in split_by_tp.items() if size % tp)
    for key, heads in (("kv_heads", model.kv_heads), ("global_attention.kv_heads", model.global_attention.kv_heads)):
        if heads and heads % tp and tp % heads:
            yield f"parallel.tp={tp} is neither a divisor nor a multiple of model.{key} ({heads})"
    if pp * vpp > model.layers:
        yield f"parallel.pp={pp} × parallel.vpp={vpp} makes {pp * vpp} chunks of only {model.layers} layers"
    if vpp > 1 and pp == 1:
        yield f"parallel.vpp={vpp} interleaves a pipeline, but parallel.pp is 1"
    if not moe.experts and (ep > 1 or etp != tp):
        yield f"parallel.ep={ep} and parallel.etp={etp} split experts, but the model has none"
    elif moe.experts % ep:
        yield f"parallel.ep={ep} does not divide model.moe.experts ({moe.experts})"
    if moe.experts and moe.hidden % etp:
        yield f"expert tensor parallelism of {etp} does not divide model.moe.hidden ({moe.hidden})"
    if 2 * cp > config.data.seq_len:
        yield f"parallel.cp={cp} cuts a sequence into {2 * cp} chunks, but data.seq_len is {config.data.seq_len}"
    if ranks % (tp * cp * pp):
        degrees = f"parallel.tp={tp}{f' × parallel.cp={cp}' * (cp > 1)} × parallel.pp={pp}"
        yield f"{degrees} needs a multiple of {tp * cp * pp} ranks, but there are {ranks}"
        return
    if ranks % (etp * ep * pp):
        yield f"etp={etp} × ep={ep} × pp={pp} needs a multiple of {etp * ep * pp} ranks, but there are {ranks}"

    dp, micro, batch = data_parallel_size(parallel, ranks), micro_batch_size(config, ranks), config.train.global_batch
    group = pp if vpp > 1 else 1
    if batch % (unit := dp * micro * group):
        interleaved = f" × pp={pp}, as interleaving needs" if vpp > 1 else ""
        yield (
            f"train.global_batch={batch} is no multiple of {dp} data-parallel ranks × train.micro_batch={micro}"
            f"{interleaved} (train.global_batch={max(1, round(batch / unit)) * unit} is)"
        )


def workable_layouts(config: Config, ranks: int, interleavings: tuple[int, ...] = (1,)) -> Iterator[ParallelConfig]:
    model, layers = config.model, list(dict.fromkeys(layer_parts(config.model)))
    tps, eps = (divisors(math.gcd(ranks, size)) for size in (model.heads, model.moe.experts or 1))
    pps = [pp for pp in divisors(ranks) if pp <= model.layers]
    most_cp = max(config.parallel.cp, config.data.seq_len // FEWEST_CONTEXT_TOKENS)
    cps = [cp for cp in divisors(ranks) if cp <= most_cp]
    for tp, cp, pp, ep, vpp in product(tps, cps, pps, eps, interleavings):
        parallel = replace(config.parallel, tp=tp, cp=cp, pp=pp, ep=ep, vpp=vpp, etp=None, split="balanced")
        if next(clashes(replace(config, parallel=parallel), ranks, layers), None) is None:
            yield parallel


def as_overrides(parallel: ParallelConfig, asked: ParallelConfig) -> str:
    """What to add to a command line that asks for `asked`, to get `parallel`."""
    words = [f"parallel.{name}={getattr(parallel, name)}" for name in ("tp", "pp", "vpp", "ep")]
    if max(parallel.cp, asked.cp) > 1:
        words.append(f"parallel.cp={parallel.cp}")
    if parallel.etp or asked.etp:
        words.append(f"parallel.etp={parallel.etp or 'null'}")
    if isinstance(parallel.split, list):
        words.append(f"'parallel.split=[{','.join(map(str, parallel.split))}]'")
    elif (parallel.split, asked.split) != ("balanced", "balanced"):
        words.append(f"parallel.split={parallel.split}")
    return " ".join(words)


def check_layout(config: Config, ranks: int) -> None:
    reasons = list(clashes(config, ranks))
    if not reasons:
        return
    asked = config.parallel

    def distance(other: ParallelConfig) -> float:
        return sum(abs(math.log(getattr(other, name) / getattr(asked, name))) for name in _DEGREES)

    message = f"This layout cannot work: {'; '.join(reasons)}."
    nearest = min(workable_layouts(config, ranks, (1, asked.vpp)), key=distance, default=None)
    if nearest is not None:
        message += f" The nearest that works on {ranks} rank{'s' * (ranks > 1)} is {as_overrides(nearest, asked)}."
    raise UserError(message)
