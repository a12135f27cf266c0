# The documentation topics and top-level modules of the running Python: real text with no download.
train: builtin:python
