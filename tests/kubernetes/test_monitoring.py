"""The alert rules and the dashboard ask only for what a daemon exports."""

import json
import re

import pytest
import yaml

from tests.lab.daemon import Daemon
from tests.lab.needs import CHECKOUT

FILES = CHECKOUT / "daemonset/chart/files"


def alert_queries():
    groups = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
    return [rule["expr"] for group in groups for rule in group["rules"]]


def dashboard_queries():
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), {"registry.test": "http://127.0.0.1:1"}) as daemon:
        return daemon.get("/metrics").body.decode()


@pytest.mark.parametrize("queries", [alert_queries, dashboard_queries])
def test_every_metric_and_label_value_exists(exported, queries):
    text = "\n".join(queries())
    used = set(re.findall(r"p2pimg_\w+", text))
    assert used
    assert used - set(re.findall(r"^# TYPE (\w+)", exported, re.MULTILINE)) == set()
    for name, label, value in re.findall(r'(p2pimg_\w+)\{(\w+)!?="(\w+)"\}', text):
        assert f'{name}{{{label}="{value}"}}' in exported
