"""RQ with a real forking worker and its scheduler."""

import datetime
import subprocess
import time

import redis
from rq import Queue, Retry, Worker, get_current_job
from rq.command import send_shutdown_command, send_stop_job_command
from rq.exceptions import DuplicateJobError
from rq.job import Job
from rq.results import Result

from common import HOST, PATIENCE, PORT, URL, check, eq, main, raises, until, worker

r = redis.Redis(HOST, PORT, socket_timeout=2 * PATIENCE)
queue = Queue("orders", connection=r)


def add(a: int, b: int) -> int:
    return a + b


def double_the_dependency() -> int:
    return 2 * get_current_job().dependency.return_value()


def flaky(failures: int) -> int:
    attempt = r.incr(f"attempts:{get_current_job().id}")
    if attempt <= failures:
        raise ValueError("card declined")
    return attempt


def endless() -> None:
    r.set("endless", "running")
    time.sleep(2 * PATIENCE)


def wait_for_status(job: Job, status: str) -> None:
    until(lambda: job.get_status() == status, f"{job.func_name} to be {status}")


def result_arrives_on_a_stream() -> None:
    job = queue.enqueue("py_rq.add", 2, 3, result_ttl=600)
    eq(job.latest_result(timeout=PATIENCE).return_value, 5)
    wait_for_status(job, "finished")
    assert job.id in queue.finished_job_registry
    assert 0 < r.ttl(job.key) <= 600


def dependency_runs_first() -> None:
    first = queue.create_job("py_rq.add", args=(20, 1))
    first.save()
    second = queue.enqueue("py_rq.double_the_dependency", depends_on=first)
    eq(second.get_status(), "deferred")
    queue.enqueue_job(first)
    wait_for_status(second, "finished")
    eq(second.return_value(), 42)


def retry_and_failure() -> None:
    lucky = queue.enqueue("py_rq.flaky", 2, retry=Retry(max=2))
    wait_for_status(lucky, "finished")
    eq(lucky.return_value(), 3)
    unlucky = queue.enqueue("py_rq.flaky", 1)
    wait_for_status(unlucky, "failed")
    assert "card declined" in unlucky.latest_result().exc_string
    queue.failed_job_registry.requeue(unlucky)
    wait_for_status(unlucky, "finished")
    eq([it.type for it in unlucky.results()], [Result.Type.SUCCESSFUL, Result.Type.FAILED])


def scheduled() -> None:
    due = int(time.time()) + 2
    job = queue.enqueue_at(datetime.datetime.fromtimestamp(due, datetime.UTC), "time.time")
    wait_for_status(job, "finished")
    assert job.return_value() >= due


def unique_and_cancelled() -> None:
    unserved = Queue("unserved", connection=r)
    job = unserved.enqueue("py_rq.add", 1, 1, job_id="once", unique=True)
    with raises(DuplicateJobError):
        unserved.enqueue("py_rq.add", 1, 1, job_id="once", unique=True)
    eq(unserved.job_ids, ["once"])
    job.cancel()
    eq((unserved.job_ids, unserved.canceled_job_registry.get_job_ids()), ([], ["once"]))


def remote_control(process: subprocess.Popen[bytes]) -> None:
    (registered,) = Worker.all(connection=r)
    eq(registered.name, "packer")
    assert registered.ip_address.startswith(f"{HOST}:"), registered.ip_address
    job = queue.enqueue("py_rq.endless")
    until(lambda: r.get("endless"), "the job to start")
    send_stop_job_command(r, job.id)
    wait_for_status(job, "stopped")
    send_shutdown_command(r, "packer")
    eq(process.wait(PATIENCE), 0)
    eq(Worker.all(connection=r), [])


def body() -> None:
    options = ("--url", URL, "--name", "packer", "--with-scheduler")
    with worker("-m", "rq.cli", "worker", *options, queue.name) as process:
        check(result_arrives_on_a_stream)
        check(dependency_runs_first)
        check(retry_and_failure)
        check(scheduled)
        check(unique_and_cancelled)
        check(remote_control, process)


if __name__ == "__main__":
    main(body)
