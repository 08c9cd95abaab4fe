"""One real cluster for all the tests of this folder that need one.

Those tests are steps: they run in order, and after one fails the rest are skipped.
"""

from contextlib import ExitStack

import pytest

from tests.kubernetes import image
from tests.kubernetes.site import Site


@pytest.fixture(scope="package")
def running_site(tmp_path_factory):
    image.ingredients()
    with ExitStack() as stack:
        site = Site(stack, tmp_path_factory.mktemp("kubernetes"))
        site.broken = False
        yield site


@pytest.fixture
def site(running_site, request):
    if running_site.broken:
        pytest.skip("an earlier step failed")
    failures = request.session.testsfailed
    yield running_site
    if request.session.testsfailed > failures:
        running_site.broken = True
        print(running_site.describe())
