# For a multiple of 16 ranks. With 8 GPUs in a node, the all-to-all of the experts stays inside it.
pp: 2
ep: 8
