"""redis-py's client-side cache: reads are served locally until the server invalidates them."""

import redis
from redis.cache import CacheConfig

from common import HOST, PATIENCE, PORT, check, eq, lifetimes, main, until


def invalidation() -> None:
    writer = redis.Redis(HOST, PORT, socket_timeout=PATIENCE)
    reader = redis.Redis(
        HOST, PORT, socket_timeout=PATIENCE, protocol=3, cache_config=CacheConfig()
    )
    writer.set("price", 1)
    eq(reader.get("price"), b"1")
    eq(reader.get_cache().size, 1)
    eq(reader.get("price"), b"1")
    writer.set("price", 2)
    until(lambda: reader.get("price") == b"2", "invalidation by SET")
    writer.eval("return redis.call('incr', KEYS[1])", 1, "price")
    until(lambda: reader.get("price") == b"3", "invalidation by a script")
    for lifetime in lifetimes():
        offer = f"offer:{lifetime}"
        writer.set(offer, "on", px=lifetime)
        if reader.get(offer) == b"on":
            break
    until(lambda: reader.get(offer) is None, "invalidation by an expiry that no command touched")
    eq(reader.get("price"), b"3")
    writer.flushdb()
    until(lambda: reader.get("price") is None, "invalidation by FLUSHDB")


main(lambda: check(invalidation))
