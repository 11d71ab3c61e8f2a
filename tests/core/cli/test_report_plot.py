"""The picture of `clipcore report`."""

import math
from xml.etree import ElementTree

import numpy as np

from clipcore._cli import _report_plot
from clipcore._cli._monitors import read_monitors
from command_line import NAMES, monitor_state, run_text, save_json


def test_the_picture_marks_the_events_and_sets_nonfinite_cells_apart():
    figure = _report_plot.draw(read_monitors(save_json(monitor_state(window=8))))
    earlier, window, heat, _ = figure.axes
    norms, spikes, limit, nonfinite = window.lines
    assert list(norms.get_xdata()) == [*range(5, 13)]
    assert (list(spikes.get_xdata()), list(nonfinite.get_xdata())) == ([8, 11], [6, 9])
    assert list(earlier.lines[1].get_xdata()) == [4]
    assert set(limit.get_ydata()) == {50}
    assert [label.get_text() for label in heat.get_yticklabels()] == NAMES
    assert [label.get_text() for label in heat.get_xticklabels()] == ["4", "6", "8", "9", "11"]
    (mesh,) = heat.collections
    cells = mesh.get_array()
    assert (cells[2, 0], cells[0, 2], cells[0, 0]) == (20, 90, 1)
    is_apart = (mesh.to_rgba(cells) == mesh.cmap.get_over()).all(axis=-1)
    assert np.argwhere(is_apart).tolist() == [[0, 1], [1, 1], [2, 1], [3, 1], [3, 3]]


def test_the_picture_of_a_thousand_tensors_has_few_rows_and_every_spike():
    names = [f"layers.{i}.weight" for i in range(1000)]
    changes = {step: {names[step * 59]: math.inf if step < 16 else 400} for step in range(2, 17)}
    heat = _report_plot.draw(read_monitors(save_json(monitor_state(changes, 16, names)))).axes[1]
    labels = [label.get_text() for label in heat.get_yticklabels()]
    cells = heat.collections[0].get_array()
    assert len(labels) == len(cells) <= 40
    assert labels[cells[:, 0].argmax()] == "layers.118.weight"
    assert labels[cells[:, -1].argmax()] == "layers.937.weight +62"
    assert (cells > 100).sum(axis=0).tolist() == [1] * 15


def test_names_stay_text_with_one_event_or_none():
    import matplotlib

    name = "$\\nothing{$\x1b[8m"
    saved = {name: monitor_state({3: {name: 50}}, 3, [name]), "new": monitor_state(steps=0)}
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        shown = run_text("report", save_json(saved), "--plot", "p.svg")
    assert "$\\nothing{$\\x1b[8m (50x)" in shown
    assert shown.replace("\n", "").isprintable()
    assert "$\\nothing{$\\x1b[8m" in ElementTree.parse("p.svg").getroot().itertext()
