"""Keeps redis-py's cluster client busy until standard input ends, and fails on any error.

Usage: redis_py.py PORT. It prints "ready" once every kind of work has gone round.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from redis.cluster import RedisCluster

KEYS = 40
PATIENCE = 60

Step = Callable[[RedisCluster, str, int], object]


def count(cluster: RedisCluster, key: str, _: int) -> object:
    return cluster.incr(key)


def count_in_script(cluster: RedisCluster, key: str, _: int) -> object:
    return cluster.eval("return redis.call('HINCRBY', KEYS[1], 'n', 1)", 1, key)


def count_in_transaction(cluster: RedisCluster, key: str, lap: int) -> object:
    transaction = cluster.pipeline(transaction=True)
    transaction.rpush(key, lap)
    transaction.expire(key, 3600)
    return transaction.execute()[0]


def count_in_pipeline(cluster: RedisCluster, key: str, lap: int) -> object:
    pipeline = cluster.pipeline()
    pipeline.zadd(key, {str(lap): lap})
    pipeline.set(f"{key}:elsewhere", lap)
    pipeline.zcard(key)
    return pipeline.execute()[2]


def repeat(step: Step, ready: threading.Barrier, stopped: threading.Event) -> None:
    """Each step returns how often it has run on its key, so a lost or doubled write shows."""
    try:
        cluster = RedisCluster("127.0.0.1", int(sys.argv[1]), socket_timeout=PATIENCE)
        lap = 0
        while not stopped.is_set():
            lap += 1
            for number in range(KEYS):
                key = f"redis-py:{step.__name__}:{number}"
                if (found := step(cluster, key, lap)) != lap:
                    raise AssertionError(f"{key} counts {found}, not {lap}")
                stopped.wait(0.005)
            if lap == 1:
                ready.wait(PATIENCE)
    finally:
        if not stopped.is_set():
            ready.abort()


def main() -> None:
    steps = [count, count_in_script, count_in_transaction, count_in_pipeline]
    ready = threading.Barrier(len(steps) + 1)
    stopped = threading.Event()
    with ThreadPoolExecutor(len(steps)) as pool:
        runs = [pool.submit(repeat, step, ready, stopped) for step in steps]
        try:
            ready.wait(PATIENCE)
            print("ready", flush=True)
            sys.stdin.read()
        finally:
            stopped.set()
            for run in runs:
                run.result()


if __name__ == "__main__":
    main()
