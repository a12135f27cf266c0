# For a multiple of 256 ranks.
tp: 8
pp: 8
ep: 32
