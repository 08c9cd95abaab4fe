"""Gives freed memory back to the system.

glibc keeps each thread's freed buffers for that thread, so the heap would creep up to the sum of their peaks.
"""

import asyncio
import ctypes

from p2pimg.oci.beat import until_beat

_EVERY = 4.0


async def keep_trimmed() -> None:
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # other C libraries have none
    while True:
        await asyncio.sleep(until_beat(_EVERY))
        if trim:
            await asyncio.to_thread(trim, ctypes.c_size_t(0))
