"""The `limits` rate limiter, whose strategies are Lua scripts, over RESP2 and RESP3."""

import time
from concurrent.futures import ThreadPoolExecutor

from limits import RateLimitItemPerDay, RateLimitItemPerSecond
from limits.storage import RedisStorage
from limits.strategies import STRATEGIES, RateLimiter

from common import PATIENCE, URL, check, eq, main, until

DAILY = RateLimitItemPerDay(10)


def counts_each_user(limiter: RateLimiter) -> None:
    start = time.time()
    assert limiter.hit(DAILY, "ann", cost=7)
    reset_time, remaining = limiter.get_window_stats(DAILY, "ann")
    eq(remaining, 3)
    assert start < reset_time <= time.time() + 2 * DAILY.get_expiry()
    eq([limiter.hit(DAILY, "ann") for _ in range(4)], [True, True, True, False])
    eq((limiter.test(DAILY, "ann"), limiter.test(DAILY, "bob")), (False, True))
    limiter.clear(DAILY, "ann")
    assert limiter.hit(DAILY, "ann")


def exact_under_contention(limiter: RateLimiter) -> None:
    with ThreadPoolExecutor(4) as pool:
        eq(sum(pool.map(lambda _: limiter.hit(DAILY, "crowd"), range(60))), 10)


def window_reopens(limiter: RateLimiter) -> None:
    limit = RateLimitItemPerSecond(2)
    until(lambda: not limiter.hit(limit, "cy", cost=2), "a refusal")
    until(lambda: limiter.hit(limit, "cy"), "the next window")


def reset_spares_other_keys(limiter: RateLimiter) -> None:
    connection = limiter.storage.get_connection()
    connection.set("unrelated", 1)
    assert limiter.hit(DAILY, "di", cost=10)
    assert limiter.storage.reset() >= 1
    eq(connection.keys(), [b"unrelated"])
    assert limiter.hit(DAILY, "di")


def body() -> None:
    for protocol in (2, 3):
        storage = RedisStorage(URL, protocol=protocol, socket_timeout=PATIENCE)
        assert storage.check()
        for name, strategy in STRATEGIES.items():
            storage.reset()
            for fn in (
                counts_each_user,
                exact_under_contention,
                window_reopens,
                reset_spares_other_keys,
            ):
                check(fn, strategy(storage), label=f"RESP{protocol} {name}")


main(body)
