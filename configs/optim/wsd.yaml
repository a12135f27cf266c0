# Warm-up, a stable learning rate, then a linear decay over the last fifth.
schedule: wsd
decay: 0.2
