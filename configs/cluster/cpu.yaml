# One rank on each node, for trying a cluster out.
gpus_per_node: 0
cpus_per_rank: 1
time: "01:00:00"
stop_seconds: 120
