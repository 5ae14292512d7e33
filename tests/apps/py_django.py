"""Django's built-in Redis cache: pages in database 0, sessions in database 1."""

import itertools

import django
from django.conf import settings
from django.core.cache import cache
from django.http import HttpRequest, HttpResponse
from django.test import Client
from django.urls import path
from django.views.decorators.cache import cache_page

from common import PATIENCE, URL, check, eq, main, raises, until

REDIS = {
    "BACKEND": "django.core.cache.backends.redis.RedisCache",
    "OPTIONS": {"socket_timeout": PATIENCE},
}
settings.configure(
    SECRET_KEY="test",
    ALLOWED_HOSTS=["testserver"],
    ROOT_URLCONF=__name__,
    CACHES={
        "default": {**REDIS, "LOCATION": URL + "/0"},
        "sessions": {**REDIS, "LOCATION": URL + "/1"},
    },
    SESSION_ENGINE="django.contrib.sessions.backends.cache",
    SESSION_CACHE_ALIAS="sessions",
    MIDDLEWARE=["django.contrib.sessions.middleware.SessionMiddleware"],
)
django.setup()

renders = itertools.count(1)


def visit(request: HttpRequest) -> HttpResponse:
    request.session["visits"] = request.session.get("visits", 0) + 1
    return HttpResponse(str(request.session["visits"]))


def logout(request: HttpRequest) -> HttpResponse:
    request.session.flush()
    return HttpResponse()


def page(_request: HttpRequest) -> HttpResponse:
    return HttpResponse(str(next(renders)))


urlpatterns = [
    path("visit", visit),
    path("logout", logout),
    path("page", cache_page(600)(page)),
    path("ticker", cache_page(1)(page)),
]


def cache_api() -> None:
    cache.set("user", {"name": "Zoë", "raw": b"\0\xff"})
    eq(cache.get("user"), {"name": "Zoë", "raw": b"\0\xff"})
    assert cache.add("n", 1) and not cache.add("n", 2)
    eq((cache.incr("n", 10), cache.decr("n")), (11, 10))
    with raises(ValueError):
        cache.incr("missing")
    cache.set_many({"a": 1, "b": [2]}, 600)
    eq(cache.get_many(["a", "b", "c"]), {"a": 1, "b": [2]})
    assert cache.touch("a", None) and cache.touch("b", 600) and not cache.touch("c", 5)
    cache.delete_many(["a", "b"])
    cache.set("n", 1, timeout=0)
    eq(cache.get_many(["a", "b", "n"]), {})


def cached_page_expires() -> None:
    client = Client()
    eq([client.get("/page").content for _ in range(3)], [b"1"] * 3)
    eq(client.get("/ticker").content, b"2")
    until(lambda: client.get("/ticker").content == b"3", "the page to expire")


def sessions() -> None:
    ann, bob = Client(), Client()
    eq([c.get("/visit").content for c in (ann, ann, bob, ann)], [b"1", b"2", b"1", b"3"])
    old = ann.cookies["sessionid"].value
    ann.get("/logout")
    ann.cookies["sessionid"] = old
    eq(ann.get("/visit").content, b"1")


def clearing_the_cache_keeps_sessions() -> None:
    ann = Client()
    ann.get("/visit")
    cache.set("stale", 1)
    cache.clear()
    eq(cache.get("stale"), None)
    eq(ann.get("/visit").content, b"2")


def body() -> None:
    for fn in (cache_api, cached_page_expires, sessions, clearing_the_cache_keeps_sessions):
        check(fn)


main(body)
