"""The picture of `clipcore replay`."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import clipcore
from clipcore._cli import _replay_plot
from clipcore._cli._main import main
from clipcore._cli._replay_summary import gather_evidence, summarize
from clipcore._logs import read_log
from command_line import LOG_NORMS, write_log


def draw(norms):
    log, replay = read_log("log.csv"), clipcore.replay(clipcore.clip_norm(1.5), norms)
    summary = summarize(log, gather_evidence(log), [("rule", replay)])
    (axes,) = _replay_plot.draw(log, [replay], summary).axes
    return axes


def test_the_picture_shows_norms_limit_and_clipped_steps():
    axes = draw(LOG_NORMS)
    norms, clipped, limit, nonfinite = axes.lines
    assert axes.get_yscale() == "log"
    np.testing.assert_array_equal(norms.get_ydata(), LOG_NORMS)
    assert clipped.get_xydata().tolist() == [[120, 8], [140, 3], [180, 2]]
    assert set(limit.get_ydata()) == {1.5}
    assert list(nonfinite.get_xdata()) == [160]


def test_dollar_signs_in_a_name_are_drawn_as_text():
    import matplotlib

    name = r"grad_norm $\nothing{$"
    Path("$a^$.csv").write_text(f"step,{name}\n1,2\n2,3\n")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["replay", "$a^$.csv", "--rule", "1", "--plot", "p.svg"]) == 0
    assert f"$a^$.csv: {name}, 2 norms" in ElementTree.parse("p.svg").getroot().itertext()


def test_the_picture_of_a_long_log_has_every_spike_and_is_rasterized():
    norms = np.ones(6000)
    norms[[333, 1234]] = 90, 40
    write_log(norms)
    norm_line, marks, _ = draw(norms).lines
    np.testing.assert_array_equal(norm_line.get_ydata(), norms)
    assert marks.get_xydata().tolist() == [[6660, 90], [24680, 40]]
    assert norm_line.get_rasterized()
