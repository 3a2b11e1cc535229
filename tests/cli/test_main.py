import json
import os
import signal
import subprocess
import sys
import warnings

import pytest

from hf_padkit import __version__
from hf_padkit.cli import profile_report
from hf_padkit.cli.main import run

PADKIT = [sys.executable, "-m", "hf_padkit"]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [1, 2]}\n')
    return str(tmp_path / "ids.jsonl")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [(["--help"], "profile"), (["profile", "-h"], "--tokenizer"), (["--version"], f"padkit {__version__}")],
)
def test_help_and_version_load_nothing_heavy(arguments, shown):
    done = subprocess.run([sys.executable, "-X", "importtime", *PADKIT[1:], *arguments], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert shown in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "datasets", "numpy", "pyarrow", "matplotlib"}
    assert "rich.console" not in imported or "typer.rich_utils" in imported  # which older versions load for any help


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nothing"], "No such command"),
        (["profile"], "Missing argument"),
        (["profile", "a.csv", "--batch-size", "0"], "--batch-size"),
        (["profile", "a.csv", "--plot", "a.docx"], ".png"),
        (["profile", "a.csv", "--plot", "no/folder/a.png"], "no folder"),
        (["profile", "\x1b[31m.csv"], r"\x1b[31m.csv: there is no such file"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(arguments, cause, capsys):
    assert run(arguments) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("padkit: error: ")
    assert err.count("\n") == 1
    assert cause in err


def test_no_command_shows_the_help(capsys):
    assert run([]) == 2
    assert "profile" in capsys.readouterr().err


def test_an_unforeseen_failure_has_a_traceback_only_on_request(data, capsys, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("first\nsecond")

    monkeypatch.setattr(profile_report, "build_profile", fail)
    assert run(["profile", data]) == 2
    assert capsys.readouterr().err.startswith("padkit: error: RuntimeError: first second")
    monkeypatch.setenv("PADKIT_TRACEBACK", "1")
    with pytest.raises(RuntimeError):
        run(["profile", data])


def test_a_warning_is_one_line_beside_the_json(data, capsys, monkeypatch):
    build = profile_report.build_profile
    monkeypatch.setattr(
        profile_report, "build_profile", lambda *a, **k: warnings.warn("mind this", stacklevel=1) or build(*a, **k)
    )
    assert run(["profile", data, "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["rows"] == 1
    assert err == "padkit: warning: mind this\n"


@pytest.mark.parametrize("option", ["--json", "--help", "--batch-size=2"])
def test_a_closed_pipe_ends_quietly(option, data):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*PADKIT, "profile", data, option], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_ends_quietly():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A shell's background jobs start with the signal ignored.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([*PADKIT, "profile", "-"], preexec_fn=restore, **pipes) as process:
        # More than a pipe holds, so the command is at work once this returns.
        process.stdin.write(b'{"input_ids": [1, 2]}\n' * 50_000)
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == (b"", b"")
    assert process.returncode == 130


def test_an_ascii_terminal_gets_a_report(tmp_path):
    (tmp_path / "données.jsonl").write_text('{"input_ids": [1, 2]}\n')
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*PADKIT, "profile", tmp_path / "données.jsonl"], capture_output=True, env=environment)
    assert done.returncode == 0
    assert b"####" in done.stdout


def test_without_lm_eval_its_command_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "hf_padkit.harness", raising=False)
    monkeypatch.setitem(sys.modules, "lm_eval.api.instance", None)
    assert run(["lm-eval", "--tasks", "piqa"]) == 2
    assert 'pip install ".[lm-eval]"' in capsys.readouterr().err
