"""How a command ends when its output has nowhere to go, its extra is missing, or it is stopped."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.commands import FEEDLINE
from support.proxy import Answer

STORED = Path(__file__).parents[1] / "stored"


def inspect_into(output, unbuffered=""):
    done = subprocess.run(
        [*FEEDLINE, "inspect", STORED / "dataset/mill"],
        env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        stdout=output,
        stderr=subprocess.PIPE,
        text=True,
    )
    return done.returncode, done.stderr


@pytest.mark.parametrize("unbuffered", ["", "1"], ids=["at the end", "in the middle"])
def test_a_closed_pipe_ends_quietly_with_the_status_of_sigpipe(unbuffered):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        assert inspect_into(pipe, unbuffered) == (141, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_message():
    with open("/dev/full", "wb") as full:
        assert inspect_into(full) == (1, "feedline: [Errno 28] No space left on device\n")


@pytest.mark.parametrize(
    ("words", "ranks"),
    [("train training/recipe.toml", 1), ("export training/saved -o out", 1), ("index in", 2)],
)
def test_without_torch_a_command_says_what_to_install(words, ranks, tmp_path):
    (tmp_path / "training").symlink_to(STORED / "training")
    code = "import sys; sys.modules['torch'] = None; from feedline.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, *words.split()],
        cwd=tmp_path,
        env=os.environ | {"RANK": "0", "WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.startswith("feedline: ")
    assert done.stderr.endswith('pip install ".[train]"\n')


@pytest.mark.parametrize("fault", [Answer(503, "SlowDown"), "stall"], ids=["refusing", "silent"])
def test_ctrl_c_ends_the_opening_of_inputs_in_an_outage(s3, proxy, monkeypatch, fault):
    for number in range(3):
        s3.put(f"raw/{number}.jsonl", b"{}\n")
    monkeypatch.setenv("FEEDLINE_S3_PATIENCE", "3600")
    monkeypatch.setenv("FEEDLINE_S3_TIMEOUT", "3600")
    proxy.fault = lambda request: fault if request.path.endswith(".jsonl") else None
    with subprocess.Popen([*FEEDLINE, "shuffle", f"{s3.url}/raw/"]) as process:
        try:
            while not any(sent.fault for sent in proxy.requests) and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=30) == 130
        finally:
            process.kill()


def test_users_text_in_a_warning_or_an_error_stays_text():
    code = r"""
from feedline import cli, errors
def run():
    errors.warn("odd \x1b[31m\nname")
    raise errors.FeedlineError("x\nWrote \x1b[2J")
cli._run = run
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.splitlines() == [
        r"Warning: odd \x1b[31m\nname",
        "feedline: x",
        r"  Wrote \x1b[2J",
    ]
