"""The HTTP client for byte ranges.

huggingface_hub's own parses each TLS record in Python, which holds a download to about 2 Gbit/s on any number of
cores. urllib3 takes a third of that time.
"""

import os
from collections.abc import Iterator
from functools import cache
from urllib.request import getproxies

import urllib3
from huggingface_hub.utils import get_session, httpx

from ..store import CONNECTIONS

_FIRST_READ = 1 << 12
_LARGEST_READ = 1 << 19


def bulk_client() -> httpx.Client:
    """Proxies are left to huggingface_hub, so that they work as in any other program that uses it."""
    return _direct_client() if getproxies().keys().isdisjoint(("http", "https", "all")) else get_session()


@cache
def _direct_client() -> httpx.Client:
    return httpx.Client(transport=_Transport(), follow_redirects=True)


os.register_at_fork(after_in_child=_direct_client.cache_clear)  # A child must not share its parent's connections.


class _Transport(httpx.BaseTransport):
    def __init__(self) -> None:
        self._pools = urllib3.PoolManager(maxsize=CONNECTIONS, ssl_context=httpx.create_ssl_context())

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        try:
            reply = self._pools.request(
                request.method,
                str(request.url),
                headers=dict(request.headers),
                timeout=request.extensions["timeout"]["read"],
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
        except urllib3.exceptions.HTTPError as error:
            raise httpx.ConnectError(str(error.__cause__ or error)) from None
        return httpx.Response(reply.status, headers=list(reply.headers.items()), stream=_Body(reply))


class _Body(httpx.SyncByteStream):
    def __init__(self, reply: urllib3.BaseHTTPResponse) -> None:
        self._reply = reply

    def __iter__(self) -> Iterator[bytes]:
        """A read that fails loses what it had, so they start small."""
        size = _FIRST_READ
        try:
            while data := self._reply.read(size, decode_content=False):
                yield data
                size = min(2 * size, _LARGEST_READ)
        except urllib3.exceptions.HTTPError as error:
            raise httpx.ReadError(str(error)) from None

    def close(self) -> None:
        """A connection that was read to its end has gone back to the pool already, and stays open."""
        self._reply.close()
        self._reply.release_conn()
