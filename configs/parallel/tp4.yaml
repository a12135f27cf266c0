# Tensor parallelism within a node; data parallelism over the rest.
tp: 4
