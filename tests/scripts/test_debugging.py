"""Every VS Code configuration runs, and a real debugger stops inside training_step on 2 ranks."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from harness import ROOT, free_port, run_script, shell, wait_until, with_marks
from toy import build

CONFIGURATIONS = json.loads((ROOT / ".vscode/launch.json").read_text())["configurations"]


def command_of(configuration):
    program = configuration["program"].replace("${file}", "${workspaceFolder}/ddp_train.py")
    return [program.replace("${workspaceFolder}", str(ROOT)), *configuration["args"]]


@pytest.fixture
def workspace():
    for path in [*ROOT.glob("*_train.py"), ROOT / "raw_data"]:
        Path(path.name).symlink_to(path)


BY_NAME = {each["name"]: each for each in CONFIGURATIONS}
SWEPT = [
    BY_NAME[f"{name}, 2 ranks"]
    for name in ("ddp: predict", "fsdp: train", "fsdp: predict", "deepspeed: predict")
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "configuration", with_marks(CONFIGURATIONS, sweep=SWEPT), ids=lambda each: each["name"]
)
def test_each_configuration_runs(configuration, workspace):
    is_prediction = "predict" in configuration["args"]
    if is_prediction:
        run_script("cpu_train.py", "--max_steps=1", "--output_dir=runs/debug").ok()
    program, *flags = [*command_of(configuration), "--max_steps=2"]
    if "2 ranks" in configuration["name"]:
        outcome = shell(sys.executable, program, *flags, GLOO_SOCKET_IFNAME="lo")
    else:
        outcome = run_script(program, *flags)
    assert ("Predictions:" if is_prediction else "Result at step 2") in outcome.ok().output


@pytest.mark.quick
def test_debug_turns_off_what_would_fight_a_breakpoint():
    trainer = build("cpu", debug=True, num_workers=2, loggers=["wandb"], max_steps=1)
    trainer.fit()
    assert (trainer.config.num_workers, trainer.config.loggers, trainer.config.timeout) == (
        0,
        [],
        86400,
    )


class Session:
    """Just enough of the Debug Adapter Protocol."""

    connections = []

    def __init__(self, port, inbox, attach):
        Session.connections.append(socket.create_connection(("127.0.0.1", port)))
        self.connection, self.sent = Session.connections[-1], 0
        threading.Thread(target=self.listen, args=(inbox,), daemon=True).start()
        self.send("initialize", adapterID="test", pathFormat="path", linesStartAt1=True)
        self.send("attach", **attach)

    def send(self, command, **arguments):
        self.sent += 1
        body = json.dumps(
            {"seq": self.sent, "type": "request", "command": command, "arguments": arguments}
        )
        self.connection.sendall(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())

    def listen(self, inbox):
        with self.connection.makefile("rb") as stream, suppress(OSError):
            while header := stream.readline():
                stream.readline()
                inbox.put((self, json.loads(stream.read(int(header.split(b":")[1])))))


@pytest.mark.slow
def test_debugpy_stops_inside_training_step_on_two_ranks(workspace):
    configuration = next(each for each in CONFIGURATIONS if each["name"] == "ddp: train, 2 ranks")
    lines = (ROOT / "ddp_train.py").read_text().splitlines()
    start = next(number for number, text in enumerate(lines, 1) if "def training_step" in text)
    line = start + 2  # the first after its docstring
    port, inbox, places = free_port(), queue.Queue(), {}
    debugger = [
        sys.executable,
        "-Xfrozen_modules=off",
        "-m",
        "debugpy",
        "--listen",
        f"127.0.0.1:{port}",
        "--wait-for-client",
    ]
    launcher = subprocess.Popen(
        [*debugger, *command_of(configuration), "--max_steps=1"], start_new_session=True
    )
    try:
        wait_until(lambda: f"0100007F:{port:04X}" in Path("/proc/net/tcp").read_text())
        Session(port, inbox, {"subProcess": True})
        while len(places) < 2:
            session, message = inbox.get(timeout=200)
            kind, body = message.get("event") or message.get("command"), message.get("body", {})
            if kind == "initialized":
                source = {"path": str(Path("ddp_train.py").resolve())}
                session.send("setBreakpoints", source=source, breakpoints=[{"line": line}])
                session.send("configurationDone")
            elif kind == "debugpyAttach":
                Session(body["connect"]["port"], inbox, body)
            elif kind == "stopped":
                session.send("stackTrace", threadId=body["threadId"])
            elif kind == "stackTrace":
                frame = body["stackFrames"][0]
                assert frame["name"] == "training_step"
                session.send("evaluate", expression="self.world.rank", frameId=frame["id"])
            elif kind == "evaluate":
                places[body["result"]] = session
        assert set(places) == {"0", "1"}
    finally:
        os.killpg(launcher.pid, signal.SIGKILL)  # the ranks die with their launcher
        launcher.wait()
        for connection in Session.connections:  # which lets the debug adapter end
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
