"""Run functions in new processes, which a fork server starts without importing the package again."""

import multiprocessing
import os
import sys
import tempfile

import torch

TIMEOUT_SECONDS = 240

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lightning_noisegrad", "pytest"])


def run_in_processes(function, environments=({},)):
    """Call `function()` in concurrent processes, assert that all succeed, and return their combined output.

    Args:
        function: A picklable callable. It runs in the current directory.
        environments: For each process, the environment variables to add.
    """
    with tempfile.NamedTemporaryFile("r") as output_file:
        processes = [
            _CONTEXT.Process(target=_run_function, args=(function, environment, output_file.name))
            for environment in environments
        ]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(TIMEOUT_SECONDS)
        finally:
            for process in processes:
                process.kill()
        output = output_file.read()
    assert [process.exitcode for process in processes] == [0] * len(processes), output
    return output


def _run_function(function, environment, output_path):
    torch.set_num_threads(1)
    os.environ.update(environment, OMP_NUM_THREADS="1")
    with open(output_path, "a") as output_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output_file.fileno(), stream.fileno())
    function()
