"""What holds for every command."""

import json
import logging
import os
import subprocess

import pytest

from rfork.errors import printable
from rfork.protocol.messages import REPORTS_ROUTE, STATUS_ROUTE
from rfork.report import Attempt, Report
from testbed.cli import COMMAND, HOSTILE_NAME, TOKEN, get, lines_with, load, run, scrape
from testbed.planner.processes import running_planner
from testbed.processes import free_port


def is_plain_text(output):
    return output.replace("\n", "").isprintable() and "\nforged line" not in output


@pytest.mark.full
def test_the_token_shows_nowhere(keep, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "rfork")
    planner = keep(running_planner(env={"RFORK_TOKEN": TOKEN}))
    monkeypatch.setenv("RFORK_TOKEN", TOKEN)
    monkeypatch.setenv("RFORK_PLANNER", planner.url)
    monkeypatch.setenv("RFORK_REPORT_DIR", str(tmp_path))
    _, seed = keep(load("m")), keep(load("m"))
    careless = {"RFORK_TOKN": TOKEN, "RFORK_STORAGE_CONFIG": json.dumps({"secret": TOKEN})}
    working = [
        run("status"),
        run("status", "--json"),
        run("explain"),
        run("explain", seed.url),
        run("doctor", "--no-transfers", env=careless),
        run("drain"),
    ]
    refused = [
        run("status", "--token", TOKEN),
        run("explain", f"--token={TOKEN}"),
        run("status", "--seeds", f"http://user:{TOKEN}@127.0.0.1:{free_port()}"),
        run("doctor", "--model-loader-extra-config", json.dumps({"token": TOKEN})),
    ]
    assert [done.returncode for done in working + refused] == [0] * 6 + [2, 2, 2, 1]
    texts = [done.output for done in working + refused] + [caplog.text, planner.output]
    texts += [path.read_text() for path in tmp_path.glob("*.json")]
    texts += [get(seed.url + route, TOKEN).text for route in ("/metrics", STATUS_ROUTE, REPORTS_ROUTE)]
    texts.append(get(f"{planner.url}/metrics", TOKEN).text)
    assert len(texts) == 18 and all(texts)
    assert [text for text in texts if TOKEN in text] == []


@pytest.mark.slow
def test_a_hostile_model_name_stays_text(keep):
    seed = keep(load(HOSTILE_NAME))
    keep(load("plain"))  # Its report has the hostile name, as that of another model.
    for done in (run("status"), run("explain")):
        assert is_plain_text(done.output) and lines_with(done, r"m\x1b[2J", "模型 é [/b][link=x]:x:")
    as_json = run("status", "--json", "--seeds", seed.url).stdout
    assert is_plain_text(as_json) and json.loads(as_json)["seeds"][0]["offers"][0]["model"] == HOSTILE_NAME
    assert lines_with(run("status", env={"PYTHONIOENCODING": "ascii"}), r"\u6a21\u578b \xe9")
    assert {s.labels["model"] for s in scrape(seed.url) if "model" in s.labels} == {printable(HOSTILE_NAME)}


def test_every_text_of_a_report_stays_text():
    text = HOSTILE_NAME
    plain = Attempt(source=text, reason=text, detail=text)
    report = Report(
        source="peer",
        **dict.fromkeys(("reason", "detail", "transport", "layout", "model", "host"), text),
        seeds={text: 1},
        phases={text: 1},
        attempts=[plain, plain.model_copy(update={"differences": {text: (text, None)}})],
        not_seeding=plain,
    )
    done = run("explain", "-", f"{text}.json", input=report.to_json())
    assert done.stdout and done.stderr and is_plain_text(done.output)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["status", "explain", "drain"])
def test_the_command_imports_no_torch_and_uses_no_proxy(keep, command):
    seed = keep(load("m"))
    proxy = f"http://127.0.0.1:{free_port()}"
    env = {
        "PYTHONPROFILEIMPORTTIME": "1",
        "HTTP_PROXY": proxy,
        "http_proxy": proxy,
        "NO_PROXY": "",
        "no_proxy": "",
    }
    done = run(command, env=env)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and seed.url in done.stdout
    assert "rfork.net.client" in imported and not imported & {"torch", "vllm", "fastapi"}


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ([], {}, "COMMAND"),
        (["drain", "--timeout", "nan"], {}, "expected seconds"),
        (["status", "now"], {}, "does not take"),
        (["status"], {"RFORK_STALL_TIMEOUT": "soon"}, "from RFORK_STALL_TIMEOUT"),
    ],
)
def test_a_bad_flag_or_setting_gives_status_2(arguments, env, message):
    done = run(*arguments, env=env)
    assert done.returncode == 2 and message in done.stderr


def test_a_closed_pipe_ends_it_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run([*COMMAND, "status"], stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (141, b"")
