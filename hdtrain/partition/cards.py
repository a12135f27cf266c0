"""The data sheets' dense bf16 peaks in TFLOP/s, which MFU is a share of, by the name that the driver gives a GPU."""

import re

_PEAKS = {
    r"H[18]00( 80GB HBM3)?|H200|GH200( \d+GB?.*)?": 989.0,
    r"H[12]00 NVL": 835.0,
    r"H[18]00 PCIe": 756.0,
    r"H20": 148.0,
    r"B200": 2250.0,
    r"A[18]00([- ](SXM4|PCIe|[48]0GB))*": 312.0,
    r"L40S": 362.0,
    r"L4": 121.0,
    r"RTX A6000": 155.0,
    r"RTX 3090": 71.0,
    r"RTX 4090": 165.0,
    r"RTX 5090": 210.0,
}


def data_sheet_tflops(device_name: str) -> float | None:
    """The whole name must match: a laptop's chip, or a MIG slice, has another peak than the card it is named after."""
    name = device_name.removeprefix("NVIDIA ").removeprefix("GeForce ")
    return next((peak for pattern, peak in _PEAKS.items() if re.fullmatch(pattern, name, re.IGNORECASE)), None)
