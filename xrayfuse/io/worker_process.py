"""The worker of `worker_pool`. It calls each pickled (function, arguments) that it receives."""

import os
import pickle
import sys
from contextlib import suppress
from importlib import import_module

PIPE_BYTES = 2**20  # The parent takes the GIL for each read, so larger reads are faster.


def is_worker() -> bool:
    return getattr(sys.modules["__main__"], "__file__", None) == __file__


def serve_requests(module_name: str) -> None:
    with os.fdopen(os.dup(1), "wb") as responses:
        os.dup2(2, 1)  # What a decoder prints must not reach `responses`.
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):  # The user's quota of pipe buffers is exhausted.
                fcntl.fcntl(responses, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        import_module(module_name)
        responses.write(b"\nready\n")
        responses.flush()
        while sys.stdin.buffer.peek():  # type: ignore[union-attr]
            function, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(function(*arguments), responses, pickle.HIGHEST_PROTOCOL)
            responses.flush()


if __name__ == "__main__":
    serve_requests(sys.argv[1])
