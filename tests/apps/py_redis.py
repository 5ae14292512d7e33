"""redis-py as a web shop uses it, once over RESP2 and once over RESP3."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import redis
import redis.asyncio

from common import HOST, PATIENCE, PORT, check, eq, lifetimes, main, raises, until


def settings_of(r: redis.Redis) -> dict[str, int]:
    return {name: r.get_connection_kwargs()[name] for name in ("protocol", "socket_timeout")}


def data_types(r: redis.Redis, p: str) -> None:
    blob = bytes(range(256)) * 1024
    assert r.set(p + "blob", blob, ex=600, nx=True) and not r.set(p + "blob", "x", nx=True)
    eq(r.getex(p + "blob", persist=True), blob)
    eq(r.ttl(p + "blob"), -1)
    r.hset(p + "cart", mapping={"tea": 1, "total": "10.5"})
    eq(r.hincrbyfloat(p + "cart", "total", 0.1), 10.6)
    eq(r.hgetall(p + "cart"), {b"tea": b"1", b"total": b"10.6"})
    r.zadd(p + "top", {"ann": 1.5, "bob": 3, "cy": float("inf")})
    eq(
        [tuple(x) for x in r.zrange(p + "top", 0, 1, desc=True, withscores=True)],
        [(b"cy", float("inf")), (b"bob", 3.0)],
    )
    r.sadd(p + "tags", "a", "b")
    eq(set(r.smembers(p + "tags")), {b"a", b"b"})
    with raises(redis.ResponseError, "WRONGTYPE"):
        r.lpush(p + "cart", "x")


def pipelines(r: redis.Redis, p: str) -> None:
    pipe = r.pipeline(transaction=False)
    for _ in range(500):
        pipe.incr(p + "n")
    eq(pipe.execute(), list(range(1, 501)))
    eq(
        r.pipeline().rpush(p + "l", "a", "b").lpop(p + "l").lrange(p + "l", 0, -1).execute(),
        [2, b"a", [b"b"]],
    )
    # A run-time error does not roll a transaction back; a queue-time error discards it.
    got = r.pipeline().incr(p + "n").incr(p + "l").incr(p + "n").execute(raise_on_error=False)
    eq((got[0], type(got[1]), got[2]), (501, redis.ResponseError, 502))
    with raises(redis.ResponseError, "wrong number of arguments"):
        r.pipeline().incr(p + "n").execute_command("GET").execute()
    eq(r.get(p + "n"), b"502")


def watch(r: redis.Redis, p: str) -> None:
    r.set(p + "stock", 100)
    with r.pipeline() as pipe, raises(redis.WatchError):
        pipe.watch(p + "stock")
        r.decr(p + "stock")
        pipe.multi()
        pipe.set(p + "stock", 0).execute()

    def buy(pipe: redis.client.Pipeline) -> None:
        left = int(pipe.get(p + "stock"))
        pipe.multi()
        pipe.set(p + "stock", left - 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: r.transaction(buy, p + "stock"), range(60)))
    eq(r.get(p + "stock"), b"39")


def watch_sees_expiry(r: redis.Redis, p: str) -> None:
    with r.pipeline() as pipe, raises(redis.WatchError):
        for lifetime in lifetimes():
            pipe.reset()
            r.set(p + "hold", "mine", px=lifetime)
            pipe.watch(p + "hold")
            if pipe.exists(p + "hold"):
                break
        time.sleep(lifetime / 1000 + 0.1)
        pipe.multi()
        pipe.set(p + "sold", 1).execute()


def lock(r: redis.Redis, p: str) -> None:
    first, second = r.lock(p + "lock", timeout=600), r.lock(p + "lock", timeout=600, sleep=0.02)
    assert first.acquire() and not second.acquire(blocking=False)
    first.extend(0.1, replace_ttl=True)
    assert second.acquire(blocking_timeout=PATIENCE), "the first lock never expired"
    with raises(redis.exceptions.LockNotOwnedError):
        first.release()
    second.extend(600)
    assert 900_000 < r.pttl(p + "lock") <= 1_200_000
    second.reacquire()
    assert 300_000 < r.pttl(p + "lock") <= 600_000
    second.release()
    assert not second.locked()


def pubsub(r: redis.Redis, p: str) -> None:
    with r.pubsub() as sub:
        sub.subscribe(p + "news")
        sub.psubscribe(p + "n*")

        def take() -> dict[str, object]:
            return until(sub.get_message, "a pub/sub message")

        eq([take()["type"], take()["type"]], ["subscribe", "psubscribe"])
        eq(r.publish(p + "news", "hi"), 2)
        eq(
            [(m["type"], m["data"]) for m in (take(), take())],
            [("message", b"hi"), ("pmessage", b"hi")],
        )


def pubsub_health_check(r: redis.Redis, p: str) -> None:
    client = redis.Redis(HOST, PORT, health_check_interval=0.1, **settings_of(r))
    with client, client.pubsub() as sub:
        sub.subscribe(p + "idle")
        eq(sub.get_message(timeout=PATIENCE)["type"], "subscribe")
        time.sleep(0.2)
        eq(sub.get_message(timeout=0.1), None)  # sends PING on the subscribed connection
        eq(sub.get_message(timeout=0.1), None)
        r.publish(p + "idle", "hi")
        eq(until(sub.get_message, "a message after the health check")["data"], b"hi")


def scan_iter(r: redis.Redis, p: str) -> None:
    keys = {f"{p}user:{i}".encode() for i in range(300)}
    r.mset(dict.fromkeys(keys, 1))
    r.hset(p + "user:index", mapping=dict.fromkeys(keys, 1))
    eq({k for k, _ in r.hscan_iter(p + "user:index", count=25)}, keys)
    eq(set(r.scan_iter(_type="hash", match=p + "user:*")), {f"{p}user:index".encode()})
    eq(len(set(r.scan_iter(match=f"*{p}user:1?", count=50))), 10)
    for key in r.scan_iter(match=p + "user:*", count=25):  # deleting while scanning
        r.unlink(key)
    eq(r.keys(p + "user:*"), [])


def databases(r: redis.Redis, p: str) -> None:
    r.set(p + "env", "production")
    with redis.Redis(HOST, PORT, db=1, **settings_of(r)) as other:
        eq(other.get(p + "env"), None)


def async_blocking_pop(r: redis.Redis, p: str) -> None:
    async def go() -> None:
        async with redis.asyncio.Redis(host=HOST, port=PORT, **settings_of(r)) as a:
            eq(await a.blpop([p + "q"], 0.1), None)
            waiting = asyncio.create_task(a.blpop([p + "q"], PATIENCE))
            await asyncio.sleep(0.1)
            await a.rpush(p + "q", "job")
            eq((await waiting)[1], b"job")

    asyncio.run(go())


def body() -> None:
    for protocol in (2, 3):
        r = redis.Redis(HOST, PORT, protocol=protocol, client_name="shop", socket_timeout=PATIENCE)
        for fn in (
            data_types,
            pipelines,
            watch,
            watch_sees_expiry,
            lock,
            pubsub,
            pubsub_health_check,
            scan_iter,
            databases,
            async_blocking_pop,
        ):
            check(fn, r, f"resp{protocol}:", label=f"RESP{protocol}")


main(body)
