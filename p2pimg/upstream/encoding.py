"""Bodies that a proxy has gzipped although the request asked for no encoding. Runtimes decode them too."""

import asyncio
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping

from p2pimg.oci.errors import Unavailable

__all__ = ["Gunzip", "is_gzipped"]

_AT_ONCE = 256 << 10  # of output; more would hold up the loop
_GZIP = 16 + zlib.MAX_WBITS
_SPAN = re.compile(r"([0-9]{1,18})-([0-9]{1,18})/")


def is_gzipped(headers: Mapping[str, str], length: int | None, blob_size: int) -> bool:
    """An object store may label a gzip layer so, and send it as it is. Its length gives that away."""
    if headers.get("Content-Encoding", "").strip().lower() not in ("gzip", "x-gzip"):
        return False
    span = _SPAN.search(headers.get("Content-Range", ""))
    return length != (int(span[2]) - int(span[1]) + 1 if span else blob_size)


class Gunzip:
    def __init__(self, read_raw: Callable[[], Awaitable[bytes]], host: str) -> None:
        self._read_raw, self._host = read_raw, host
        self._inflater = zlib.decompressobj(_GZIP)
        self._pending = b""

    async def read(self) -> bytes:
        """The next bytes; empty at the end. Cancelling it loses none."""
        while True:
            await asyncio.sleep(0)  # a few bytes can inflate to very many
            if self._inflater.eof and self._pending:  # another gzip member follows
                self._inflater = zlib.decompressobj(_GZIP)
            try:
                data = b"" if self._inflater.eof else self._inflater.decompress(self._pending, _AT_ONCE)
            except zlib.error:
                raise Unavailable(f"{self._host} calls a body gzip, and it is not") from None
            if data or self._pending:
                self._pending = self._inflater.unused_data or self._inflater.unconsumed_tail
            if data:
                return data
            if not self._pending:
                self._pending = await self._read_raw()
                if not self._pending:
                    return b""
