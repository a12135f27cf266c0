"""Sums that are made up as training goes.

python examples/data_source.py +stage=hd2
hdtrain preview +stage=hd2 data.source=examples/data_source.py:Sums
"""

import sys

import hdtrain


class Sums(hdtrain.DataSource):
    def sample(self, index, context):
        # Only the index decides the sample, so every layout and every resume reads the same data.
        return self.packed(context, context.rng(index), remainders=range(1, 10))

    def validation(self, context):
        return [self.packed(context, context.rng(index), remainders=[0]) for index in range(32)]

    def packed(self, context, rng, remainders):
        """The first number's last digit keeps the held-out sums apart."""
        count = context.seq_len // 2
        firsts = 10 * rng.randint(100, size=count) + rng.choice(remainders, size=count)
        texts = [f"{a}+{b}={a + b}" for a, b in zip(firsts, rng.randint(1000, size=count), strict=True)]
        return hdtrain.pack(context.encode(texts), context.seq_len)


if __name__ == "__main__":
    result = hdtrain.train(sys.argv[1:], data=Sums())
    print(result.checkpoint, result.metrics[-1]["valid_loss"])
