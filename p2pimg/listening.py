"""Opens one of the daemon's HTTP ports."""

import os
import ssl
from contextlib import AsyncExitStack

from aiohttp import web

from p2pimg.oci.address import Address
from p2pimg.oci.errors import Error

_MAX_HEADER = 32 << 10  # some clouds' passwords are several KiB


async def listen(
    stack: AsyncExitStack,
    flag: str,
    address: Address,
    app: web.Application,
    tls: ssl.SSLContext | None = None,
) -> web.BaseSite:
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.05,
        keepalive_timeout=120,
        max_field_size=_MAX_HEADER,
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    host = None if address.host in ("", "::") else address.host
    site = web.TCPSite(runner, host, address.port, ssl_context=tls, backlog=4096)
    try:
        await site.start()
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise Error(f"{flag}: can't listen on {address}: {reason}") from None
    return site
