# For a multiple of 32 ranks. With 8 GPUs in a node, the all-to-all of the experts stays inside it.
tp: 4
pp: 4
ep: 8
