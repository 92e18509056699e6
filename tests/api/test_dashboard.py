"""Each query of the Grafana dashboard is put to a real Prometheus that scrapes a real daemon."""

import json
import math
import os
import re
import signal
import urllib.parse
from contextlib import suppress

from tests.api.test_metrics import ROOT, SHIPPED, ask
from tests.gateway import upstream
from tests.gateway.conftest import Gateway
from tests.support import gpu_node, server, sleeping_server
from tests.support.hub import CHECKPOINT
from tests.support.programs import running
from tests.support.waiting import until

DASHBOARD = json.loads((ROOT / "etc/grafana/trtllmd.json").read_text())
TARGETS = [(p["title"], target) for p in DASHBOARD["panels"] for target in p.get("targets", ())]


def start_a_node_with_every_metric(node):
    model = node.folder / "model"
    model.mkdir()
    for name, text in CHECKPOINT.items():
        (model / name).write_text(text)
    vllm = {"runtime": "vllm", "model": model, "executable": sleeping_server.install(node.folder)}
    gpu_node.plug_in(node)
    gateway = Gateway(node)
    gateway.set_keys(alice="sk-of-alice")
    gateway.key = "sk-of-alice"
    slots = {
        "chat": upstream.slot(),
        "rare": upstream.slot(name="other", on_demand=True),
        "shares": vllm | {"gpu_memory": "20GiB"},
        "broken": server.slot("--exit=1", restart={"max_failures": 1, "retry_after": False}),
        "off": server.slot(autostart=False, front=node.ports.take(), standby=True),
    }
    gateway.start(slots)
    gateway.chat("rare")
    assert node.ctl("cordon", "7").returncode == 0
    return gateway


def test_every_query_gives_series_with_the_labels_of_its_legend(node):
    node.settings["metrics"], port = node.ports.take(), node.ports.take()
    instance = f"127.0.0.1:{node.settings['metrics']}"
    gateway = start_a_node_with_every_metric(node)
    config = node.folder / "prometheus.yml"
    sample = (SHIPPED / "prometheus.yml").read_text().replace("127.0.0.1:9410", instance)
    config.write_text(sample.replace("15s", "1s").replace("alerts.", f"{SHIPPED}/alerts."))

    def query(text):
        """Returns the series that have a number. Grafana would fill in the variables."""
        text = text.replace("$instance", instance).replace("$__rate_interval", "1m")
        reply = ask(port, f"/api/v1/query?query={urllib.parse.quote(text)}")
        assert reply.status == 200, f"{text}: {reply.text}"
        return [
            one for one in reply.json["data"]["result"] if not math.isnan(float(one["value"][1]))
        ]

    def is_ready():
        with suppress(ConnectionError):
            return ask(port, "/-/ready").status == 200

    def unanswered():
        gateway.chat("chat")  # A quantile needs requests between two scrapes.
        return [
            f"{title}: {target['expr']}"
            for title, target in TARGETS
            for labels in [set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))]
            if not any(labels <= set(one["metric"]) for one in query(target["expr"]))
        ]

    def headline():
        stats = ((title, target) for title, target in TARGETS if target.get("instant"))
        return {title: float(query(target["expr"])[0]["value"][1]) for title, target in stats}

    with running(
        "prometheus",
        f"--config.file={config}",
        f"--storage.tsdb.path={node.folder / 'tsdb'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ):
        until(is_ready, "Prometheus")
        until(lambda: not unanswered(), lambda: f"series for {unanswered()}")
        expected = {"Slots ready": 3, "Slots down": 1, "Slots with drift": 0, "GPUs out of use": 1}
        expected |= {"Config refused": 0, "Unusable folders": 0}
        until(lambda: headline() == expected, lambda: f"{expected}, not {headline()}")

        # A cause's series begins at 1, which increase() alone would miss.
        [restarts] = (target["expr"] for title, target in TARGETS if title.startswith("Restarts"))

        def restarted():
            return [one["metric"]["slot"] for one in query(f"{restarts} > 0")]

        os.kill(node.slot("shares")["pid"], signal.SIGKILL)
        until(lambda: "shares" in restarted(), "its first restart")
        assert "chat" not in restarted()

        [nodes] = [one for one in DASHBOARD["templating"]["list"] if one["type"] == "query"]
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", nodes["query"]).groups()
        assert [one["metric"][label] for one in query(metric)] == [instance]
