# For a multiple of 8 ranks, and sequences of 8,192 tokens or more.
tp: 2
cp: 2
pp: 2
