"""An order pipeline on a consumer group: one consumer dies, the others take over its work."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import redis

from common import HOST, PATIENCE, PORT, check, eq, main, raises

r = redis.Redis(HOST, PORT, decode_responses=True, protocol=2, socket_timeout=PATIENCE)


Entry = tuple[str, dict[str, str]]


def read(stream: str, consumer: str, start: str = ">", **options: int) -> list[Entry]:
    reply = r.xreadgroup("g", consumer, {stream: start}, **options)
    return reply[0][1] if reply else []


def settle(entry_id: str, order: dict[str, str]) -> None:
    eq(
        r.pipeline().incrby("revenue", order["amount"]).xack("orders", "g", entry_id).execute()[1],
        1,
    )


def each_order_once() -> None:
    r.xgroup_create("orders", "g", "$", mkstream=True)
    with raises(redis.ResponseError, "BUSYGROUP"):
        r.xgroup_create("orders", "g", "$")
    lost = [r.xadd("orders", {"amount": n}) for n in range(1, 6)]
    eq([i for i, _ in read("orders", "dead", count=5)], lost)

    all_placed = threading.Event()

    def consume(name: str) -> None:
        while True:
            last_round = all_placed.is_set()
            while batch := read("orders", name, count=7, block=600):
                for entry in batch:
                    settle(*entry)
            if last_round:
                return

    with ThreadPoolExecutor(2) as pool:
        consumers = [pool.submit(consume, name) for name in ("a", "b")]
        time.sleep(0.1)
        try:
            for n in range(6, 101):
                r.xadd("orders", {"amount": n})
        finally:
            all_placed.set()
        for consumer in consumers:
            consumer.result()
    eq(
        r.xpending("orders", "g"),
        {
            "pending": 5,
            "min": lost[0],
            "max": lost[-1],
            "consumers": [{"name": "dead", "pending": 5}],
        },
    )
    eq(r.xautoclaim("orders", "g", "a", 3_600_000)[1], [])
    cursor, claimed, _ = r.xautoclaim("orders", "g", "a", 200)
    eq((cursor, [i for i, _ in claimed]), ("0-0", lost))
    pending = r.xpending_range("orders", "g", "-", "+", 10)
    eq([(p["consumer"], p["times_delivered"]) for p in pending], [("a", 2)] * 5)
    for entry in claimed:
        settle(*entry)
    eq(r.get("revenue"), "5050")
    eq(r.xgroup_delconsumer("orders", "g", "dead"), 0)


def dashboard() -> None:
    r.xgroup_create("events", "g", "0", mkstream=True)
    ids = [r.xadd("events", {"n": n}) for n in range(10)]
    read("events", "a", count=4)
    r.xack("events", "g", ids[0])
    r.xclaim("events", "g", "b", 0, [ids[1]])
    group = r.xinfo_groups("events")[0]
    eq(
        [group[k] for k in ("pending", "entries-read", "lag", "last-delivered-id")],
        [3, 4, 6, ids[3]],
    )
    eq([(c["name"], c["pending"]) for c in r.xinfo_consumers("events", "g")], [("a", 2), ("b", 1)])
    info = r.xinfo_stream("events")
    eq([info[k] for k in ("length", "groups", "last-generated-id")], [10, 1, ids[-1]])


def restart_after_trim() -> None:
    r.xgroup_create("log", "g", "0", mkstream=True)
    ids = [r.xadd("log", {"n": n}) for n in range(3)]
    read("log", "a")
    eq(r.xtrim("log", minid=ids[1], approximate=False), 1)
    eq(read("log", "a", "0"), [(ids[0], {}), (ids[1], {"n": "1"}), (ids[2], {"n": "2"})])
    eq(r.xautoclaim("log", "g", "b", 0)[2], [ids[0]])
    eq(r.xpending("log", "g")["pending"], 2)


main(lambda: [check(fn) for fn in (each_order_once, dashboard, restart_after_trim)])
