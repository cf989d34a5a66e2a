"""The child process. It runs as a script, and answers pickled requests on its standard pipes with a backend."""

import ctypes
import os
import pickle
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, BinaryIO

_PR_SET_PDEATHSIG = 1


def _receive(pipe: BinaryIO, requests: queue.SimpleQueue[Any]) -> None:
    """The pipe closes when the parent ends, however it ends, and that ends even a run that hangs."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(0)


def _prepare_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    if sys.platform == "linux":
        import fcntl
        import resource

        # Native code that hangs while it holds the interpreter's lock would keep `_receive` from running.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for pipe in (0, 1):
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)


def _import_backend(reference: str) -> Any:
    """From the copy of the package that this file belongs to, whatever is installed."""
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    import_module("optimizer.runtime.errors")
    del sys.path[0]
    module, _, name = reference.partition(":")
    return getattr(import_module(module), name)()


def _time(backend: Any, feeds: dict[str, Any], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        backend.run(feeds)
        times.append(time.perf_counter() - start)
    return times


def _peak_memory() -> int | None:
    with suppress(OSError), open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    return None


def main() -> None:
    _prepare_process()
    # Libraries get neither pipe: what they print would land among the answers, and on Windows, loading one hangs
    # while a thread waits on standard input.
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for standard in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), standard)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(questions, requests), daemon=True).start()
    backend = None
    with suppress(Exception):  # it is raised again at the first request, which can report it
        backend = _import_backend(sys.argv[1])
    from optimizer.runtime.errors import NotInstalledError, RunError

    while True:
        method, arguments = requests.get()
        try:
            backend = backend or _import_backend(sys.argv[1])
            own: dict[str, Any] = {"time": partial(_time, backend), "peak_memory": _peak_memory}
            answer = (own.get(method) or getattr(backend, method))(*arguments)
        except RunError as error:
            answer = error
        except Exception as error:
            answer = backend.explain(error) if backend else RunError(f"the runtime cannot be started: {error}")
            if not backend and isinstance(error, ModuleNotFoundError):
                answer = NotInstalledError(error.name)
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del answer, arguments


if __name__ == "__main__":
    main()
