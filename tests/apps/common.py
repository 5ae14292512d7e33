"""Shared by the py_*.py scripts.

The machine may stall at any moment. So no check puts an upper bound on time, and a short deadline
is relied on only to pass (but see `lifetimes`).
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn, TypeVar

T = TypeVar("T")

# Seconds to wait for something that should happen. It only turns a hang into a failure.
PATIENCE = 60
SCRIPT_SECONDS_MAX = 300

# Workers import the script as a module, and get the port from their parent.
if "APPS_WORKER_PORT" in os.environ:
    PORT = int(os.environ["APPS_WORKER_PORT"])
elif len(sys.argv) == 2 and sys.argv[1].isdigit():
    PORT = int(sys.argv[1])
else:
    sys.exit(f"usage: {sys.argv[0]} PORT")
HOST = "127.0.0.1"
URL = f"redis://{HOST}:{PORT}"

failed: list[str] = []


def eq(got: object, want: object) -> None:
    if got != want:
        raise AssertionError(f"got {got!r:.300}, want {want!r:.300}")


def until(condition: Callable[[], T | None], what: str) -> T:
    end = time.monotonic() + PATIENCE
    while time.monotonic() < end:
        if value := condition():
            return value
        time.sleep(0.05)
    raise AssertionError(f"timed out waiting for {what}")


def lifetimes() -> Iterator[int]:
    """Ever longer lifetimes in milliseconds, for a step that must use a key before it expires."""
    yield from (200, 1000, 5000, 25000)
    raise AssertionError("the key never lived long enough to be used")


@contextlib.contextmanager
def raises(kind: type[Exception], text: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        if text not in str(error):
            raise
    else:
        raise AssertionError(f"{kind.__name__} was not raised")


@contextlib.contextmanager
def worker(*args: str) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `python ARGS` in its own process group, which never outlives the block."""
    env = dict(os.environ, APPS_WORKER_PORT=str(PORT), PYTHONPATH=str(Path(__file__).parent))
    with tempfile.TemporaryDirectory() as cwd, tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(
            [sys.executable, *args],
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield child
        finally:
            try:
                child.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(1)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            if failed or sys.exception():
                log.seek(0)
                print("--- worker log\n" + log.read()[-4000:])


def check(fn: Callable[..., object], *args: object, label: str = "") -> None:
    """Runs one check. A failure is recorded and the next check still runs."""
    name = f"{label} {fn.__name__}".strip()
    try:
        fn(*args)
        print("ok", name, flush=True)
    except Exception as error:
        failed.append(name)
        print(f"FAIL {name}: {type(error).__name__}: {error}", flush=True)
        traceback.print_exc(limit=3)


def main(body: Callable[[], object]) -> NoReturn:
    def stop(number: int, _frame: object) -> NoReturn:
        sys.exit(f"FAIL stopped by {signal.Signals(number).name}")

    signal.signal(signal.SIGALRM, stop)
    signal.signal(signal.SIGTERM, stop)
    signal.alarm(SCRIPT_SECONDS_MAX)
    body()
    sys.exit(1 if failed else 0)
