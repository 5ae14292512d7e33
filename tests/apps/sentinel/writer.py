"""Writes through a failover, and checks that every write which WAIT confirmed is still there.

Usage: writer.py SENTINEL_PORT...

It ends once a second primary has confirmed some writes.
"""

import itertools
import sys
import time

import redis
from redis.sentinel import Sentinel

WRITES_AFTER_FAILOVER = 50
SECONDS_MAX = 240

sentinel = Sentinel([("127.0.0.1", int(port)) for port in sys.argv[1:]], socket_timeout=30)
primary = sentinel.master_for("thermocline")
confirmed: dict[int, list[int]] = {}
end = time.monotonic() + SECONDS_MAX

for number in itertools.count():
    assert time.monotonic() < end, f"only these primaries confirmed writes: {list(confirmed)}"
    # WAIT is about the writes of its own connection, and a pipeline keeps to one.
    pipeline = primary.pipeline(transaction=False)
    try:
        _, replicas, info = pipeline.sadd("written", number).wait(1, 200).info("server").execute()
    except (redis.ConnectionError, redis.TimeoutError, redis.ResponseError):
        time.sleep(0.05)
        continue
    if replicas > 0:
        confirmed.setdefault(info["tcp_port"], []).append(number)
    if len(confirmed) == 2 and len(confirmed[info["tcp_port"]]) >= WRITES_AFTER_FAILOVER:
        break

present = {int(member) for member in primary.smembers("written")}
lost = set(itertools.chain(*confirmed.values())) - present
assert not lost, f"confirmed writes were lost: {sorted(lost)}"
