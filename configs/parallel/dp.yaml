# Data parallelism over all ranks.
tp: 1
pp: 1
ep: 1
