"""Mixtral."""

from hdtrain.families.mistral import Mistral


class Mixtral(Mistral):
    name = "mixtral"
    keys = {
        "moe.experts": "num_local_experts",
        "moe.top_k": "num_experts_per_tok",
        "moe.hidden": "intermediate_size",
        "moe.balance_loss": "router_aux_loss_coef",
    }
    names_when_stacked = {}
    names = {
        "router": "block_sparse_moe.gate.weight",
        "experts.*.gate": "block_sparse_moe.experts.*.w1.weight",
        "experts.*.down": "block_sparse_moe.experts.*.w2.weight",
        "experts.*.up": "block_sparse_moe.experts.*.w3.weight",
    }
