"""`p2pimg` under blockbuster from its first request on. Each blocking call is reported, even if caught."""

import os
import traceback

from aiohttp import web
from blockbuster import BlockBuster, BlockBusterFunction, BlockingError

from p2pimg.cli.main import main


def report(error, name):
    Exception.__init__(error, name)
    frames = traceback.extract_stack(limit=12)
    write(2, f"BLOCKED {name}: {[f'{frame.filename}:{frame.lineno}' for frame in frames]}\n".encode())


def watch_first(*args, **kwargs):
    web.BaseRequest.__init__ = make_request
    buster = BlockBuster()
    for name in ("threading.Lock.acquire", "threading.Lock.acquire_lock"):  # executors and log queues
        buster.functions.pop(name, None)
    for name in ("open", "pread", "preadv", "utime", "fsync"):  # the store's calls that it doesn't know
        buster.functions[f"os.{name}"] = BlockBusterFunction(os, name)
    buster.activate()
    write(2, b"WATCHING\n")
    make_request(*args, **kwargs)


if __name__ == "__main__":
    write, make_request = os.write, web.BaseRequest.__init__
    BlockingError.__init__, web.BaseRequest.__init__ = report, watch_first
    main()
