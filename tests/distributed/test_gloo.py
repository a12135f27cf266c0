"""What a CPU run must not ask of gloo."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support.layouts import run_steps
from tests.support.recording import METHODS


@pytest.mark.parametrize("overrides", [[], ["parallel.overlap=on"]])
def test_no_call_is_coalesced(overrides):
    """Such a call corrupts the heap only now and then, so no run could be trusted to show it."""
    called = set()

    def spy(name, method):
        def call(*arguments, **options):
            called.add(name)
            return method(*arguments, **options)

        return call

    with ExitStack() as patches:
        for name in METHODS:
            patches.enter_context(
                mock.patch.object(dist.ProcessGroup, name, spy(name, getattr(dist.ProcessGroup, name)))
            )
        run_steps(overrides)
    assert {"all_gather", "reduce_scatter"} <= {METHODS[name] for name in called}
    assert not [name for name in called if "coalesced" in name]
