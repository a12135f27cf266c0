"""The kinds of part that a layer is made of. Each states its tensors, their sharding and its cost. Plain Python."""
