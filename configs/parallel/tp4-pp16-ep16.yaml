# For a multiple of 256 ranks.
tp: 4
pp: 16
ep: 16
