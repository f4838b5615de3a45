"""From a dump to a person, through real Prometheus and Alertmanager."""

import contextlib
import http.server
import json
import math
import shutil
import subprocess
import threading
import time

import httpx
import pytest
import yaml

from tests.support.kit import ROOT, Daemon, free_port, require, until
from tests.support.logs import Writer

SHIPPED = ROOT / "config/prometheus"


@pytest.fixture(autouse=True)
def programs():
    require(all(map(shutil.which, ["prometheus", "promtool", "prometheus-alertmanager"])), "Prometheus is absent")


@contextlib.contextmanager
def monitoring(folder, *daemons):
    """The shipped files with this test's ports. Gives the alerts that reach the webhook, and a way to query."""
    alerts = []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            alerts.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"])
            self.send_response(200)
            self.end_headers()

    with contextlib.ExitStack() as stack:
        webhook = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Webhook))
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        stack.callback(webhook.shutdown)
        manager, server = (f"127.0.0.1:{free_port()}" for _ in range(2))
        routing = (SHIPPED / "alertmanager.yml").read_text().replace(":5001", f":{webhook.server_port}")
        (folder / "alertmanager.yml").write_text(routing)
        scraping = yaml.safe_load((SHIPPED / "prometheus.yml").read_text().replace("127.0.0.1:9093", manager))
        scraping["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        scraping["rule_files"] = [str(SHIPPED / "rules.yml")]
        scraping["scrape_configs"][0]["static_configs"] = [{"targets": [each.url[7:] for each in daemons]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(scraping))
        for command in (
            "prometheus-alertmanager --config.file=alertmanager.yml --storage.path=a --cluster.listen-address="
            f" --web.listen-address={manager}",
            f"prometheus --config.file=prometheus.yml --storage.tsdb.path=p --web.listen-address={server}",
        ):
            process = stack.enter_context(subprocess.Popen(command.split(), cwd=folder))
            stack.callback(process.kill)

        def query(expression):
            answer = httpx.get(f"http://{server}/api/v1/query", params={"query": expression}, trust_env=False)
            return answer.json()["data"]["result"]

        yield alerts, query


def test_promtool_accepts_the_rules_and_their_tests():
    subprocess.check_call(["promtool", "check", "config", SHIPPED / "prometheus.yml"])
    subprocess.check_call(["promtool", "test", "rules", SHIPPED / "rules.test.yml"])


def test_a_diverging_run_reaches_the_webhook_and_fills_the_dashboard(samples, tmp_path):
    root = shutil.copytree(samples("mindspore") / "diverge_ms210", tmp_path / "llama")
    healthy = samples("mindspore") / "train_eval_ms210"
    curves = {"loss": [2, math.nan, 2, 2], "lr": [0.5] * 4, "loss_scale": [1024] * 4}
    Writer(logged := tmp_path / "logged").curves(range(4), curves)
    with Daemon(tmp_path / "state", root, healthy, logged) as daemon, monitoring(tmp_path, daemon) as (alerts, query):

        def count_rows():
            now = time.time()
            stage = {"op_id": 0, "op_type": "MapOp", "num_workers": 1, "children": [], "rows": int(now * 100)}
            stage |= {"queue_size": 0, "queue_capacity": 4}
            stage["consumer"] = {"waited_seconds": now / 2, "worked_seconds": now / 2}
            counters = {"version": 1, "time": now, "ops": [stage]}
            (root / ".counters").write_text(json.dumps(counters))
            (root / ".counters").rename(root / "pipeline_counters_0.json")
            return len({each["labels"]["run"] for each in alerts}) == 2

        until(count_rows, 120)
        alert, passing = sorted(alerts, key=lambda each: each["labels"]["run"])
        assert passing["annotations"]["summary"] == "logged: an incident of the kind non_finite came and went"
        assert alert["labels"]["alertname"] == "DumpwatchCriticalIncident"
        assert alert["annotations"]["summary"].endswith("MSELoss_Square-op0, rank 0, iteration 3")
        subprocess.run(["promtool", "check", "metrics"], input=daemon.get("/metrics").content, check=True)
        panels = json.loads((ROOT / "config/grafana/dashboard.json").read_text())["panels"]
        expressions = [target["expr"].replace("$run", ".*") for panel in panels for target in panel["targets"]]
        assert len(expressions) > 10
        assert [each for each in expressions if not query(each)] == []


def test_two_daemons_that_share_a_run_send_one_alert_with_the_true_origin(samples, tmp_path):
    root = samples("msprobe") / "torch_two_ranks"
    with contextlib.ExitStack() as stack:
        daemons = []
        for rank in (0, 1):
            file = tmp_path / f"{rank}.toml"
            file.write_text(f'[[run]]\npath = "{root}"\nranks = "{rank}"')
            daemons.append(stack.enter_context(Daemon(tmp_path / f"state{rank}", "--config", file)))
        alerts, query = stack.enter_context(monitoring(tmp_path, *daemons))
        (alert,) = until(lambda: alerts, 120)
        assert alert["annotations"]["summary"].endswith("Torch.log.0.forward, rank 1, iteration 1")
        assert len(query("dumpwatch_incident_info")) == 2
