"""Runs code from stdin, each piece in a fork that has little memory and processor time to spare."""

import os
import pickle
import resource
import sys
import warnings
from pathlib import Path

import pyllm
import pyllm.formats.safetensors
import pyllm.text.grammar
import pyllm.text.template

SPARE_BYTES = 512 << 20
SECONDS = 10


def outcome(code, variables):
    """The exception's type, if there is one, and its message or the value of `result`."""
    if (status := Path("/proc/self/statm")).exists():
        size = int(status.read_text().split()[0]) * resource.getpagesize() + SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    try:
        exec(code, scope := {"pyllm": pyllm, **variables})
    except BaseException as error:
        return type(error) if isinstance(error, pyllm.Error) else Exception, f"{type(error).__name__}: {error}"
    return None, scope.get("result")


def serve():
    while sys.stdin.buffer.peek():
        case = pickle.load(sys.stdin.buffer)
        if not (child := os.fork()):
            os.write(1, pickle.dumps(outcome(*case)))
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            os.write(1, pickle.dumps((Exception, f"the process ended with {os.waitstatus_to_exitcode(status)}")))


if __name__ == "__main__":
    serve()
