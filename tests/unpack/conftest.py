from contextlib import ExitStack

import pytest

from tests.unpack.site import Site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        yield Site(stack, tmp_path_factory.mktemp("unpack"))
