"""wandb's online path, against a stand-in for its server."""

import gzip
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from harness import ROOT, on_ranks, series, shell
from toy import call

KEY = "0123456789" * 4
WANDB = [sys.executable, "-m", "wandb"]


class StandIn(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            content = gzip.decompress(content)
        self.server.paths.append(self.path)
        reply = {}
        if self.path == "/graphql":
            request = json.loads(content)
            reply = {"data": self.answer(request["query"], request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            stream = json.loads(content)
            history = stream.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.rows += [(self.path.split("/")[-2], json.loads(row)) for row in history]
        body = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST

    def do_CONNECT(self):
        """It is also the proxy, so a request for any other host ends here."""
        self.server.other_hosts.append(self.path)
        self.send_error(403)

    def answer(self, query, variables):
        if "upsertBucket" in query:
            run = self.server.runs.setdefault(variables.get("name") or variables["id"], {})
            run.update({name: value for name, value in variables.items() if value})
            project = {"id": "p", "name": run.get("project"), "entity": {"id": "e", "name": "me"}}
            bucket = {"id": run["name"], "name": run["name"], "project": project, "config": "{}"}
            bucket.update(displayName=run.get("displayName"), sweepName=run.get("sweep"))
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            commands, self.server.commands = self.server.commands, []
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        if "sweep(" in query:
            sweep = {"id": "s", "name": "sweep1", "state": "RUNNING", "runs": {"edges": []}}
            return {"project": {"sweep": {**sweep, "config": json.dumps(self.server.sweep)}}}
        viewer = {"id": "u", "entity": "me", "username": "me", "flags": "{}"}
        return {
            "viewer": {**viewer, "teams": {"edges": []}},
            "serverInfo": {"cliVersionInfo": {"max_cli_version": "9.0.0"}, "features": []},
            "model": {"id": "p", "bucket": None},
        }

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    vars(server).update(paths=[], rows=[], runs={}, other_hosts=[], commands=[], sweep={})
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    for name in list(os.environ):
        if name.upper().startswith(("WANDB_", "XDG_", "NETRC")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    settings = dict(HOME=str(tmp_path), WANDB_BASE_URL=url, WANDB_ERROR_REPORTING="false")
    settings.update(HTTP_PROXY=url, HTTPS_PROXY=url, NO_PROXY="127.0.0.1,localhost")
    # wandb 0.18 has a second switch for error reports, and would ask PyPI for updates.
    settings.update(WANDB_CORE_ERROR_REPORTING="false", WANDB__DISABLE_UPDATE_CHECK="true")
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    yield server
    server.shutdown()
    server.server_close()
    assert not server.other_hosts and all(path.startswith("/") for path in server.paths)


def train(**settings):
    call("fit", "cpu", output_dir="run", loggers=["wandb"], **settings)


def losses(server):
    return [row["train/loss"] for _, row in server.rows if "train/loss" in row]


@pytest.mark.oldest
def test_a_fresh_login_is_used(server):
    subprocess.run([*WANDB, "login", KEY], check=True)
    assert "offline" not in on_ranks(1, train).ok().output
    ((name, run),) = server.runs.items()
    assert name == json.loads(Path("run/run.json").read_text())["id"]
    assert (run["project"], run["displayName"]) == ("samestep", "run")
    assert json.loads(run["config"])["learning_rate"]["value"] == 0.1
    assert losses(server) == series("run", "train/loss")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_a_user_who_opted_out_uploads_nothing(server, monkeypatch, mode):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    Path("wandb").mkdir()
    subprocess.run([*WANDB, mode], check=True)
    server.paths.clear()
    assert f"wandb is {mode}" in on_ranks(1, train).ok().output
    assert not server.paths and any(Path("run").glob("wandb/offline-*")) == (mode == "offline")


def train_in_a_run_of_ones_own():
    import wandb

    with wandb.init(project="mine", id="own", config={"learning_rate": 0.5}) as run:
        train()
        assert wandb.run is run and run.config["learning_rate"] == 0.5
        run.log({"afterwards": 1})


@pytest.mark.slow
def test_the_callers_run_is_used_and_left_open(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    assert "has learning_rate 0.5" in on_ranks(1, train_in_a_run_of_ones_own).ok().output
    assert list(server.runs) == ["own"] and "afterwards" in server.rows[-1][1]
    assert losses(server) == series("run", "train/loss")


@pytest.mark.slow
def test_a_trial_of_wandb_agent(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    flags = ["--max_steps=2", "--max_eval_batches=1", "--loggers=wandb", "--output_dir=run"]
    server.sweep = {"command": [sys.executable, "${program}", *flags, "${args}"]}
    trial = {"run_id": "trial1", "program": str(ROOT / "cpu_train.py")}
    server.commands = [{"type": "run", "args": {"learning_rate": {"value": 0.02}}, **trial}]
    output = shell(*WANDB, "agent", "--count=1", "me/tuning/sweep1", timeout=120).ok().output
    assert "Warning" not in output and "gnor" not in output, output
    run = server.runs["trial1"]
    assert (len(server.runs), run["project"], run["sweep"]) == (1, "tuning", "sweep1")
    assert json.loads(run["config"])["learning_rate"]["value"] == 0.02
    assert losses(server) == series("run", "train/loss")
