# Nodes of eight GPUs, with hdtrain in the Python environment that submits.
gpus_per_node: 8
cpus_per_rank: 8
memory: "0" # all of the node's
time: "04:00:00"
