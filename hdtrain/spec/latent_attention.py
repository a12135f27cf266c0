"""Multi-head latent attention, as in DeepSeek-V3."""

from hdtrain.config.model import ModelConfig
from hdtrain.spec.part import FLOAT32, Mixer, Shape, Side, Specs, linear, norm
from hdtrain.spec.recompute import Recompute

NORM_EPS = 1e-6  # of the latents, whatever the model's other norms have


class LatentAttention(Mixer):
    """A head of Q or K is its plain dimensions, then its rotated ones. All heads share K's rotated dimensions."""

    name = title = "latent attention"

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        self.plain_dims = model.head_dim - model.rotary_dims
        self.q_width, self.v_width = model.heads * model.head_dim, model.heads * model.latent.value_dim
        self.up_width = model.heads * self.plain_dims + self.v_width
        self.pair_flops = 2 * (self.q_width + self.v_width)
        self.cached_values = model.latent.kv_rank + model.rotary_dims

    @property
    def decoding_pair_flops(self) -> int:
        """Each head attends to the latent itself."""
        return 2 * self.model.heads * (self.cached_values + self.model.latent.kv_rank)

    @property
    def cached_heads(self) -> int:
        return 1

    @classmethod
    def claims(cls, model: ModelConfig, layer: int) -> bool:
        return model.latent.kv_rank > 0

    def describe(self) -> Specs:
        model, latent = self.model, self.model.latent
        specs: Specs = {}
        if latent.q_rank:
            specs |= linear("q_down", (latent.q_rank, model.hidden), split=None, bias=model.qkv_bias)
            specs["q_down_norm"] = norm(model, latent.q_rank)
        specs |= linear("q", (self.q_width, latent.q_rank or model.hidden))
        down = latent.kv_rank + model.rotary_dims, model.hidden
        specs |= linear("kv_down", down, split=None, bias=model.qkv_bias, side="source")
        specs["kv_down_norm"] = norm(model, latent.kv_rank, side="source")
        specs |= linear("kv_up", (self.up_width, latent.kv_rank), side="key")
        return specs | linear("o", (model.hidden, self.v_width), split=1, bias=model.output_bias)

    def split_sizes(self) -> dict[str, int]:
        return {"model.heads": self.model.heads}

    def kv_shapes(self, tokens: int, streams: int, tp: int) -> tuple[Shape, ...]:
        """The latent, which is far narrower than K and V, and K's rotated dimensions."""
        return (tokens // tp, streams, self.model.latent.kv_rank), (tokens, streams, 1, self.model.rotary_dims)

    def saved_bytes(self, side: Side, tp: int, width: int) -> float:
        latent = self.model.latent
        if side == "source":
            return (2 * latent.kv_rank + self.model.rotary_dims) * width / tp
        if side == "key":  # K, and V padded to K's size
            return 2 * self.q_width * width / tp
        # The latent before and after its norm; Q; the output with and without padding; the log-sum-exp.
        return ((2 * latent.q_rank + 2 * self.q_width + self.v_width) * width + self.model.heads * FLOAT32) / tp

    def freed_bytes(self, level: Recompute, side: Side, tp: int, width: int) -> float:
        return (level >= Recompute.PROJECTIONS) * {"query": 1, "key": 2, "source": 0}[side] * self.q_width * width / tp

    def workspace_bytes(self, side: Side, tp: int, width: int) -> float:
        return (3 * self.q_width if side == "query" else 2 * self.q_width + self.up_width) * width / tp

    def exchanged_bytes(self, tp: int, width: int) -> float:
        return self.saved_bytes("key", tp, width)
