"""Megatron's checkpoint format, with the writing left to us."""

from typing import Any

from megatron.core.dist_checkpointing.strategies import torch as torch_strategy


class DeferredSave(torch_strategy.TorchDistSaveShardedStrategy):
    """Its own writer starts helper processes that outlive a killed run, and in 0.21 needs a further package."""

    def __init__(self) -> None:
        super().__init__("torch_dist", 1)
        self.state: dict[str, Any] = {}

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Any) -> None:
        by_key, *_ = torch_strategy._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        self.state = torch_strategy.mcore_to_pyt_state_dict(by_key, False)
