"""`clipcore replay` as users call it."""

import json
import math
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import clipcore
from clipcore._cli import _json, _plot, _trace
from clipcore._cli._main import main
from clipcore._cli._summary import summarize
from clipcore._logs import read_log
from clipcore._rules._text import parse_rule

PAGE = Path(__file__).parents[2] / "docs" / "replay.md"
NORMS = [0.5] * 6 + [8.0, 3.0, math.nan, 2.0]


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(NORMS)


def write(norms):
    rows = "".join(f"{20 * i},{norm}\n" for i, norm in enumerate(norms))
    Path("log.csv").write_text("step,grad_norm\n" + rows)
    return Path("log.csv")


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert main(["replay", "log.csv", "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


def test_the_figures(report):
    found = report("--rule", "clip_norm(1.5)")
    read = [found[key] for key in ("column", "count", "step_spacing", "nonfinite")]
    assert read == ["grad_norm", 10, 20, 1]
    assert found["worst_spike"]["ratio"] == 16
    assert found["rules"] == [
        {
            "rule": "clip_norm(1.5)",
            "clipped_steps": 3,
            "clipped_share": 0.3,
            "skipped_spikes": 0,
            "longest_run": 2,
            "worst_spike": {"ratio": 3, "index": 6, "step": 120, "norm": 8, "clipped_norm": 1.5},
            "clipped_at": {"index": [6, 7, 9], "step": [120, 140, 180], "epoch": None},
            "skipped_at": {"index": [], "step": [], "epoch": None},
        }
    ]
    for caveat in ("only one step in 20", "cannot show how training", "before clipping"):
        assert caveat in " ".join(found["notes"])


def test_a_spike_is_measured_against_the_fifty_norms_before_it(report):
    norms = np.random.default_rng(0).lognormal(size=10_200)
    norms[10_100] = 1e4
    write(norms)
    spike = report("--rule", "no_op")["rules"][0]["worst_spike"]
    assert spike["ratio"] == pytest.approx(1e4 / np.median(norms[10_050:10_100]))


def test_a_chain_that_clips_and_skips(report, capsys):
    rule = "chain(clip_norm(1.5), skip_above(5))"
    (found,) = report("--rule", rule, "--plot", "p.svg")["rules"]
    assert (found["clipped_steps"], found["skipped_spikes"], found["longest_run"]) == (2, 1, 2)
    main(["replay", "log.csv", "--rule", rule])
    assert "2 (20.00%), skipped 1 (10.00%)" in capsys.readouterr().out


def test_the_text_names_the_largest_spikes_and_the_json_all_steps(report, capsys, monkeypatch):
    norms = np.ones(100)
    norms[5::10] = [9, 2, 8, 7, 3, 6, 5, 4, 50, 10]
    write(norms)
    rule = "chain(clip_norm(1.5), skip_above(20))"
    main(["replay", "log.csv", "--rule", rule, "--rule", "no_op"])
    text = " ".join(capsys.readouterr().out.split())
    named = "100, 500, 700, 900, 1100, 1300, 1500, 1900"
    assert f"{rule} clipped step {named} and 1 smaller" in text
    assert f"{rule} skipped step 1700 - " in text
    monkeypatch.setattr(_json, "_BLOCK", 4)
    (found,) = report("--rule", rule)["rules"]
    assert found["clipped_at"]["index"] == [5, 15, 25, 35, 45, 55, 65, 75, 95]
    assert found["skipped_at"] == {"index": [85], "step": [1700], "epoch": None}


@pytest.mark.parametrize(
    ("text", "name", "listed"),
    [
        ("[1][5/9] norm 1\n[2][5/9] norm 1\n[3][2/9] norm 4\n", "epoch 3 step 2", [[2], [2], [3]]),
        ("1\n1\n4\n", "norm no. 3", [[2], None, None]),
    ],
)
def test_steps_are_named_as_the_log_counts_them(log, report, capsys, text, name, listed):
    log.write_text(text)
    main(["replay", "log.csv", "--rule", "2"])
    assert f"\n2 clipped {name}\n" in capsys.readouterr().out
    assert list(report("--rule", "2")["rules"][0]["clipped_at"].values()) == listed


def test_the_default_rules(report):
    names = {rule["rule"] for rule in report()["rules"]}
    presets = {"autoclip()", "ema_clip()", "skip_spikes()", "spike_guard()", "zclip()"}
    assert names == {"clip_norm(1.0)", *presets}


@pytest.mark.parametrize(
    ("norms", "note"),
    [([1.0] * 9 + [0.5], "after clipping"), ([math.nan] * 100, "training raises"), ([0], "of 0")],
)
def test_a_doubtful_log_is_called_so(report, norms, note):
    write(norms)
    assert note in " ".join(report("--rule", "zclip()", "--plot", "p.svg")["notes"])


def test_saved_state_loads(report):
    report("--rule", "autoclip(50)", "--save-state", "state.json")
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
def test_rule_text(text, rule):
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
        ("--rule 1 --save-state log.csv", "the log itself"),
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


def test_the_progress_bar_needs_a_terminal(capsys, monkeypatch):
    write([1.0] * 512)
    main(["replay", "log.csv", "--rule", "zclip"])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["replay", "log.csv", "--rule", "zclip"])
    assert "\r[##########          ]  50%" in capsys.readouterr().err


def test_the_picture_shows_norms_limit_and_clipped_steps():
    log, result = read_log("log.csv"), clipcore.replay(clipcore.clip_norm(1.5), NORMS)
    (axes,) = _plot.draw(log, [_trace.trace(log, result)], summarize(log, [("rule", result)])).axes
    norms, clipped, limit, bad = axes.lines
    assert axes.get_yscale() == "log"
    np.testing.assert_array_equal(norms.get_ydata(), NORMS)
    assert clipped.get_xydata().tolist() == [[120, 8], [140, 3], [180, 2]]
    assert set(limit.get_ydata()) == {1.5}
    assert list(bad.get_xdata()) == [160]


def test_the_picture_of_a_long_log_has_few_points_and_every_extreme(monkeypatch):
    for name, value in {"_MOST_POINTS": 100, "_COLUMNS": 10, "_ROWS": 10}.items():
        monkeypatch.setattr(_trace, name, value)
    norms = np.random.default_rng(0).uniform(1, 2, 2000)
    norms[[333, 777, 1234]], norms[1600:1800] = [90, 0.01, 40], math.nan
    write(norms)
    drawn = _trace.trace(read_log("log.csv"), clipcore.replay(clipcore.clip_norm(1.5), norms))
    assert max(len(points.x) for points in drawn) < 30
    assert {(6660, 90), (15540, 0.01), (24680, 40)} < set(zip(*drawn.norms, strict=True))
    assert {(6660, 90), (24680, 40)} < set(zip(*drawn.acted, strict=True))
    assert drawn.bad.x.tolist() == [32000]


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


def test_a_near_miss_of_the_recommended_use_names_the_way(capsys):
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


def test_dollars_in_a_name_are_no_mathematics():
    import matplotlib

    name = r"grad_norm $\nothing{$"
    Path("$a^$.csv").write_text(f"step,{name}\n1,2\n2,3\n")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["replay", "$a^$.csv", "--rule", "1", "--plot", "p.svg"]) == 0
    assert f"$a^$.csv: {name}, 2 norms" in ElementTree.parse("p.svg").getroot().itertext()


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_log_is_not_replaced_under_another_name(log, capsys, link):
    link(Path("state.json"), log)
    assert main(["replay", "log.csv", "--rule", "1", "--save-state", "state.json"]) == 2
    assert "the log itself" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--save-state", "--plot"])
def test_a_log_on_standard_input_is_never_replaced(log, option):
    path = log.rename("log.svg")
    before, command = path.read_text(), [sys.executable, "-m", "clipcore", "replay", "-"]
    with path.open() as stdin:
        done = subprocess.run(
            [*command, "--rule", "1", option, path], stdin=stdin, capture_output=True
        )
    assert (done.returncode, path.read_text()) == (2, before)
    assert b"the log itself" in done.stderr
