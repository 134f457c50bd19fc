"""This process's resident memory, as Linux counts it. NaN where the system does not say."""

import math
import re
from pathlib import Path


def resident_bytes() -> float:
    return _status_bytes("VmRSS")


def peak_bytes() -> float:
    return _status_bytes("VmHWM")


def _status_bytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else math.nan
