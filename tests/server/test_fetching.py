"""Images by URL, from a web server on this machine."""

import asyncio
import gzip
import itertools
import time

import pytest

from northbridge.chat.media import fetching
from northbridge.chat.media.parts import ImagePart
from northbridge.errors import RequestError

LISTED = ["127.0.0.1"]


def fetch(*urls, hosts=LISTED):
    return fetching.fetch([ImagePart(url, "here") for url in urls], hosts)


def refusal(*urls, hosts=LISTED):
    with pytest.raises(RequestError) as caught:
        fetch(*urls, hosts=hosts)
    assert caught.value.field == "here" and "secret" not in caught.value.cause
    return caught.value.cause


def by_other_name(url):
    return url.replace("127.0.0.1", "localhost")


def endless():
    return itertools.repeat(bytes(2**16))


def test_each_address_is_fetched_once_through_its_redirects(image_host):
    direct = image_host.add(b"one")
    moved = image_host.add(endless(), 302, location=by_other_name(image_host.add(b"two")))
    fetched = fetch(direct, moved, direct, hosts=[*LISTED, "LocalHost"])
    assert fetched == {direct: b"one", moved: b"two"} and len(image_host.asked) == 3


def test_it_works_on_a_thread_that_has_an_event_loop(image_host):
    async def notebook():
        return fetch(image_host.add(b"one"))

    assert list(asyncio.run(notebook()).values()) == [b"one"]


def test_nothing_is_fetched_if_one_host_is_not_listed(image_host):
    url = image_host.add(b"one")
    assert "'127.0.0.1', which --allowed-media-domains" in refusal(url, hosts=())
    assert "'localhost'" in refusal(url, by_other_name(url))
    assert "'localhost'" in refusal(url.replace("127.0.0.1", "127.0.0.1@localhost"))
    assert "'localhost'" in refusal(by_other_name(url), hosts=["host", "local"])
    assert not image_host.asked


def test_a_redirect_is_checked_too(image_host, tmp_path):
    (tmp_path / "a.png").write_bytes(b"one")
    elsewhere = by_other_name(image_host.add(b"one"))
    assert "'localhost'" in refusal(image_host.add(status=307, location=elsewhere))
    assert "http or https" in refusal(
        image_host.add(status=302, location=(tmp_path / "a.png").as_uri())
    )
    assert len(image_host.asked) == 2


def test_redirects_end(image_host):
    url = image_host.add(b"one")
    for _ in range(fetching.REDIRECTS):
        url = image_host.add(status=301, location=url)
    assert fetch(url) == {url: b"one"}
    assert "more than 5 redirects" in refusal(image_host.add(status=301, location=url))


def test_bytes_are_counted_as_they_arrive(image_host, monkeypatch):
    assert "has over 20971520 bytes" in refusal(image_host.add(endless()))
    monkeypatch.setattr(fetching, "FETCHED_BYTES", 150)
    assert "150 bytes in all" in refusal(image_host.add(bytes(100)), image_host.add(bytes(100)))


def test_a_compressed_body_is_not_unpacked(image_host):
    url = image_host.add(gzip.compress(bytes(2**20)), content_encoding="gzip")
    assert "Content-Encoding" in refusal(url)


def test_a_trickle_meets_the_deadline(image_host, monkeypatch):
    def trickle():
        while True:
            time.sleep(0.02)
            yield b"a"

    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.3)
    assert "did not arrive within 0.3 s" in refusal(image_host.add(trickle()))


def test_a_failure_says_what_happened(image_host):
    assert "answered 404" in refusal(image_host.add(b"secret", 404))
    assert "RemoteProtocolError" in refusal(image_host.add(b"cut", content_length="100"))
    assert "not valid" in refusal("http://127.0.0.1:port/secret")
    assert "not a valid" in refusal("http://127.0.0.1:99999/secret")
