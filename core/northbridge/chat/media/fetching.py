"""Fetches images, from the hosts that the operator has listed and from no other."""

import asyncio
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx

from northbridge.chat.media.decoding import IMAGE_BYTES, too_many_bytes
from northbridge.chat.media.parts import ImagePart

FETCH_SECONDS = 20
FETCHED_BYTES = 64 * 2**20
"""Both are for all the images of a prompt together. docs/images.md states them."""
REDIRECTS = 5

_AT_ONCE = 4
# A compressed body could unpack to any size, and images are compressed already.
_HEADERS = {"accept-encoding": "identity", "user-agent": "northbridge"}


def check_addresses(parts: Sequence[ImagePart], hosts: Collection[str]) -> None:
    """Is quick, and opens no connection."""
    for part in parts:
        if part.address:
            try:
                _check_host(part, httpx.URL(part.address), hosts)
            except (httpx.InvalidURL, UnicodeError):
                raise part.error("has a URL that is not valid.") from None


def fetch(parts: Sequence[ImagePart], hosts: Collection[str]) -> dict[str, bytes]:
    """The bytes at each address that the parts have. It blocks. Raises RequestError."""
    check_addresses(parts, hosts)
    by_address = {part.address: part for part in parts if part.address}
    if not by_address:
        return {}
    # Only a task can be stopped at a deadline, and a notebook's thread has an event loop already.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, _Downloads(hosts).run(by_address)).result()


class _Downloads:
    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = hosts
        self._room = FETCHED_BYTES
        limits = httpx.Limits(max_connections=_AT_ONCE)
        self._client = httpx.AsyncClient(headers=_HEADERS, limits=limits, timeout=None)

    async def run(self, by_address: dict[str, ImagePart]) -> dict[str, bytes]:
        tasks = {}
        try:
            async with self._client, asyncio.TaskGroup() as group:
                for address, part in by_address.items():
                    tasks[address] = group.create_task(self._download(part, address))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return {address: task.result() for address, task in tasks.items()}

    async def _download(self, part: ImagePart, address: str) -> bytes:
        """Errors leave the URL out, since it may hold a secret."""
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                return await self._follow(part, self._client.build_request("GET", address))
        except TimeoutError:
            raise part.error(f"did not arrive within {FETCH_SECONDS} s. Send it as data.") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            fault = f"could not be fetched ({type(error).__name__})."
            raise part.error(f"{fault} Check its URL, or send it as data.") from None

    async def _follow(self, part: ImagePart, request: httpx.Request) -> bytes:
        """Left to follow redirects, httpx would read each one's body, however long."""
        for _ in range(REDIRECTS + 1):
            _check_host(part, request.url, self._hosts)
            response = await self._client.send(request, stream=True)
            try:
                if response.next_request is None:
                    return await self._read(part, response)
            finally:
                await response.aclose()
            request = response.next_request
        raise part.error(f"is behind more than {REDIRECTS} redirects. Give its final URL.")

    async def _read(self, part: ImagePart, response: httpx.Response) -> bytes:
        if not response.is_success:
            raise part.error(f"could not be fetched: its host answered {response.status_code}.")
        if response.headers.get("content-encoding", "").lower() not in ("", "identity"):
            raise part.error("came with a Content-Encoding, which is not read. Send it as data.")
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            self._room -= len(chunk)
            if len(body) > IMAGE_BYTES:
                raise too_many_bytes(part)
            if self._room < 0:
                raise part.error(f"takes the fetched images over {FETCHED_BYTES} bytes in all.")
        return bytes(body)


def _check_host(part: ImagePart, url: httpx.URL, hosts: Collection[str]) -> None:
    if url.scheme not in ("http", "https") or (url.port or 0) not in range(2**16):
        raise part.error("leads to a URL that is not a valid http or https one.")
    if url.host not in [host.lower() for host in hosts]:
        raise part.error(
            f"would be fetched from {url.host[:100]!r}, which --allowed-media-domains does not "
            "list. Send it as data, or list that host."
        )
