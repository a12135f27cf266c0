"""checkpoint.mirror: a second home for a run's checkpoints. It imports no torch, as it has a process of its own."""
