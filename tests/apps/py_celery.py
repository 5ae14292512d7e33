"""Celery with a real prefork worker: broker in database 0, results in database 1."""

import datetime
import time

import redis
from celery import Celery, Task, chain, chord

from common import PATIENCE, URL, check, eq, main, raises, until, worker

app = Celery("py_celery", broker=URL + "/0", backend=URL + "/1")
app.conf.update(
    task_acks_late=True,
    result_expires=600,
    broker_connection_timeout=PATIENCE,
    worker_proc_alive_timeout=PATIENCE,
)


@app.task(name="add")
def add(a: int, b: int) -> int:
    return a + b


@app.task(name="total")
def total(numbers: list[int]) -> list[object]:
    return [sum(numbers), numbers]


@app.task(name="now")
def now() -> float:
    return time.time()


@app.task(name="flaky", bind=True)
def flaky(self: Task, failures: int) -> int:
    if self.request.retries < failures:
        raise self.retry(exc=ValueError("card declined"), countdown=0, max_retries=2)
    return self.request.retries


def task_and_chain() -> None:
    result = add.delay(2, 3)
    eq(result.get(timeout=PATIENCE), 5)
    assert 0 < app.backend.client.ttl(app.backend.get_key_for_task(result.id)) <= 600
    eq(chain(add.s(1, 1), add.s(10)).delay().get(timeout=PATIENCE), 12)


def eta() -> None:
    due = time.time() + 1
    result = now.apply_async(eta=datetime.datetime.fromtimestamp(due, datetime.UTC))
    assert result.get(timeout=PATIENCE) >= due - 0.01


def chord_in_order() -> None:
    result = chord([add.s(i, i) for i in range(10)])(total.s())
    eq(result.get(timeout=PATIENCE), [90, list(range(0, 20, 2))])


def retry_and_failure() -> None:
    eq(flaky.delay(2).get(timeout=PATIENCE), 2)
    with raises(ValueError, "card declined"):
        flaky.delay(9).get(timeout=PATIENCE)


def remote_control() -> None:
    eq(app.control.ping(timeout=PATIENCE, limit=1), [{"w@test": {"ok": "pong"}}])


def everything_acknowledged() -> None:
    r = redis.Redis.from_url(URL, socket_timeout=PATIENCE)
    until(lambda: r.exists("celery", "unacked", "unacked_index") == 0, "an empty broker")


def body() -> None:
    options = ("-c", "2", "-n", "w@test", "-E", "-l", "warning")
    with worker("-m", "celery", "-A", "py_celery", "worker", *options):
        for fn in (
            task_and_chain,
            eta,
            chord_in_order,
            retry_and_failure,
            remote_control,
            everything_acknowledged,
        ):
            check(fn)


if __name__ == "__main__":
    main(body)
