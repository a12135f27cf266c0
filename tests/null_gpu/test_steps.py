"""torch's CUDA build, Inductor, Triton, NCCL's process groups and flash-linear-attention, on the null GPU."""

import pytest

from tests.null_gpu.cases import WITH_TORCH_ALONE
from tests.support.cases import assert_passed
from tests.support.commands import Outcome
from tests.support.selection import selected_parameters

pytestmark = pytest.mark.null_gpu


@pytest.fixture(scope="module")
def launched(request, null_shell, tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("cases"), [each["case"] for each in selected_parameters(request)]
    return folder, Outcome(0, "", null_shell.run("python", "-m", "tests.null_gpu.cases", folder, *names, status=None))


@pytest.mark.parametrize("case", WITH_TORCH_ALONE)
def test_whole_steps(case, launched):
    assert_passed(case, *launched)
