"""Mamba-2's chunked form against its recurrence."""

import pytest
import torch

from hdkernels.reference import recurrent_state_space
from hdkernels.stream_state_space import in_torch
from hdtrain.doctor.recurrence import Recurrence, check_recurrence


@pytest.mark.parametrize("heads", [1, 3])
def test_outputs_and_gradients_over_documents_and_streams(heads):
    finding = check_recurrence(
        "torch", in_torch, torch.float32, Recurrence("Mamba-2", recurrent_state_space, heads, 8, 4)
    )
    assert finding.passed, str(finding)
