# The nodes of gpu.yaml, with hdtrain in cluster.container.image.
defaults:
  - gpu
  - _self_
container:
  runtime: pyxis
