"""Continued pretraining with Hidden Decoding, on Megatron-core."""
