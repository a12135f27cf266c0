"""Real ranks that stand for several nodes, and rows that travel in chunks however few they are."""

import os
from contextlib import contextmanager
from unittest import mock

from hdtrain.partition import dispatch


@contextmanager
def as_on_a_cluster(nodes):
    """`nodes` names the node of each rank. None changes nothing."""
    if nodes is None:
        yield
        return
    with (
        mock.patch.dict(os.environ, GROUP_RANK=nodes[int(os.environ["RANK"])]),
        mock.patch.multiple(dispatch, ROWS_FOR_AN_EXPERT=1, VALUES_FOR_A_RANK=1),
    ):
        yield
