"""The command's options, errors and warnings."""

import json
import math
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import clipcore
from clipcore._cli._main import main, parser
from clipcore._rules._parser import parse_rule
from command_line import replay_json

PAGE = Path(__file__).parents[3] / "docs" / "replay.md"


def test_the_default_rules_are_a_fixed_limit_and_the_presets():
    names = {rule["rule"] for rule in replay_json()["rules"]}
    presets = {"autoclip()", "ema_clip()", "skip_spikes()", "spike_guard()", "zclip()"}
    assert names == {"clip_norm(1.0)", *presets}


def test_saved_state_loads():
    replay_json("--rule", "autoclip(50)", "--save-state", "state.json")
    clipper = clipcore.Clipper(clipcore.autoclip(100, include_current=False))
    clipper.load_state_dict(json.loads(Path("state.json").read_text()))
    assert clipper([[100.0]])[0].tolist() == [8.0]


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        (" zclip(z_thresh=3, max_norm=None)", clipcore.zclip(z_thresh=3, max_norm=None)),
        ("clipcore.spike_guard()", clipcore.spike_guard()),
        ("autoclip", clipcore.autoclip()),
        ("0.5", clipcore.clip_norm(0.5)),
        ("clip_norm(inf)", clipcore.clip_norm(math.inf)),
        ("EMA(response=mean_clipping)", clipcore.ema_clip(response=clipcore.mean_clipping)),
        ("clip_norm(Percentile(90), warmup_clip=1)", clipcore.autoclip(90, warmup_clip=1)),
    ],
)
def test_rule_text_is_parsed(text, rule):
    assert parse_rule(text) == rule


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--rule \"open('made', 'w')\"", "unknown name 'open'"),
        ("--rule \"zclip(__import__('os').mkdir('made'))\"", "unknown name"),
        ("--rule 'zclip(z_thresh=1+2)'", "1 + 2 is not allowed"),
        ("--rule 'zclip(**x)'", "written out"),
        ("--rule 'zclp()'", "did you mean zclip?"),
        ("--rule 'zclip('", "never closed"),
        ("--rule 'zclip(z=3)'", "unexpected keyword argument 'z'"),
        ("--rule 'zclip(z_thresh=-1)'", "z_thresh must be"),
        ("--rule 'agc()'", "each unit"),
        ("--rule \"partition({'a': zclip})\"", "the norm of each part"),
        ("--rule \"partition({'a': zclip, 'a': no_op})\"", "the same key twice"),
        ("--rule 'partition({**x})'", "is not allowed"),
        ("--rule 'chain(1)'", "part 0: expected a rule"),
        ("--rule \"zclip(nonfinite='raise')\"", "position 8"),
        (f"--rule {'(' * 9_000}", "at most 5,000 characters"),
        ("--save-state s.json", "exactly one --rule"),
        ("--rule 1 --save-state log.csv", "the input itself"),
        ("--rule 1 --save-state .", "not a file"),
        ("--rule 1 --save-state p.png --plot p.png", "both"),
        ("--rule 1 --save-state s.json --plot no/p.png", "no folder"),
        (f"--rule 1 --save-state s.json --plot {'p' * 300}.png", "too long"),
        ("--plot p.txt", "must end in"),
        ("--column loss", "no numbers under 'loss'"),
    ],
    ids=lambda text: text[:30],
)
def test_an_error_is_one_line_and_writes_nothing(log, capsys, arguments, cause):
    before = log.read_text()
    assert main(["replay", "log.csv", *shlex.split(arguments)]) == 2
    out, err = capsys.readouterr()
    assert cause in err
    assert (out, err.count("\n")) == ("", 1)
    assert (list(Path().iterdir()), log.read_text()) == ([log], before)


def test_a_missing_file_or_extra_is_named(capsys, monkeypatch):
    assert main(["replay", "other.csv"]) == 2
    assert "cannot read other.csv: No such file" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["replay", "log.csv", "--plot", "p.png"]) == 2
    assert "clipcore[plot]" in capsys.readouterr().err


def test_a_warning_is_one_line(capsys):
    assert main(["replay", "log.csv", "--rule", "autoclip(0.1)"]) == 0
    assert re.fullmatch(r"clipcore: warning: .*pass 10\n", capsys.readouterr().err)


def test_importing_clipcore_loads_no_reader():
    code = "import sys, clipcore; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "clipcore._replay" in loaded
    assert not re.findall(r"clipcore\._logs|clipcore\._cli|matplotlib|tensorboard", loaded)


def test_the_manuals_commands_print_what_it_shows():
    page = PAGE.read_text()
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S))
    prelude = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}\n'
    prelude += 'clipcore() { python -m clipcore "$@"; }\n'
    done = subprocess.run(["bash", "-ec", prelude + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (shown,) = re.findall(r"^```text\n(.*?)^```", page, re.M | re.S)
    assert shown in done.stdout
    assert '"source": "standard input"' in done.stdout
    assert Path("replay.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(Path("clip_state.json").read_text())["metrics"]["steps"] == 2000


def test_an_error_points_to_the_right_command_or_rule(capsys):
    assert main(["report", "log.csv"]) == 2
    assert "use clipcore replay" in capsys.readouterr().err
    assert main(["replay", "log.csv", "--rule", "monitor(step_guard())"]) == 2
    assert "spike_guard() is step_guard() without it" in capsys.readouterr().err


def test_text_from_a_log_stays_text(capsys):
    name = "grad_norm\x1b[8m\x07\u202e"
    Path("log.jsonl").write_text("".join(json.dumps({name: i % 3 + 1}) + "\n" for i in range(9)))
    assert main(["replay", "log.jsonl", "--rule", "1", "--plot", "p.svg"]) == 0
    assert main(["replay", "log.jsonl", "--column", "loss"]) == 2
    for text in capsys.readouterr():
        assert "grad_norm\\x1b[8m" in text
        assert text.replace("\n", "").isprintable()
    ElementTree.parse("p.svg")


def test_the_help_mentions_the_guard():
    assert "guard" in parser().description
