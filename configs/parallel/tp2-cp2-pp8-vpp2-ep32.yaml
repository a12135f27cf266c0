# For a multiple of 256 ranks, and sequences of 8,192 tokens or more.
tp: 2
cp: 2
pp: 8
vpp: 2
ep: 32
