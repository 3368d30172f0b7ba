"""Runs a subprocess and measures its wall-clock time and peak memory."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class ProcessResult(NamedTuple):
    """Wall-clock time, peak resident memory and standard output of a process."""

    seconds: float
    peak_gigabytes: float
    output: str


def run(command: list[str], environment: dict[str, str] | None = None) -> ProcessResult:
    """Runs `command` with the additional variables in `environment`. Exits if it fails."""
    start_time = time.perf_counter()
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | (environment or {}), text=True
    )
    assert process.stdout is not None
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    if status != 0:
        exit_code = os.waitstatus_to_exitcode(status)
        sys.exit(f"command failed with exit code {exit_code}: {' '.join(command)}")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return ProcessResult(seconds, usage.ru_maxrss * bytes_per_unit / 1e9, output)
