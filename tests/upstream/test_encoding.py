"""Bodies that are labelled gzip, rightly or not."""

import gzip
import random

import pytest

from p2pimg.oci.errors import Unavailable
from p2pimg.upstream.encoding import Gunzip
from tests.real.misbehaviours import OddRegistry
from tests.upstream.pulls import APP, DATA, IMAGE, drain, read


def gunzip(body, step):
    parts = (body[start : start + step] for start in range(0, len(body), step))

    async def read_raw():
        return next(parts, b"")

    return Gunzip(read_raw, "proxy.test")


@pytest.mark.parametrize("step", [1, 7, 1 << 20])
async def test_several_members_in_pieces_of_any_size(step):
    members = [random.Random(0).randbytes(500), b"", bytes(1 << 20), b"end"]
    assert await drain(gunzip(b"".join(map(gzip.compress, members)), step)) == b"".join(members)


async def test_a_little_input_gives_a_bounded_output_and_nonsense_is_named():
    assert len(await gunzip(gzip.compress(bytes(8 << 20)), 1 << 20).read()) <= 1 << 20
    with pytest.raises(Unavailable, match=r"proxy\.test calls a body gzip"):
        await gunzip(b"plain text", 100).read()


@pytest.mark.parametrize("part", [slice(0, None), slice(1000, 5000)], ids=["whole", "range"])
@pytest.mark.parametrize("is_true", [True, False], ids=["gzipped", "only labelled"])
async def test_a_blob_comes_as_it_was_pushed(stack, connect, is_true, part):
    registry = await stack.enter_async_context(OddRegistry())
    registry.add(APP.name, "v1", IMAGE)
    registry.gzips = is_true
    registry.amend = lambda ask, response: response.headers.update({"Content-Encoding": "gzip"})
    client = await connect(registry.url)
    assert await read(client, start=part.start, stop=part.stop, likely_size=len(DATA)) == DATA[part]
