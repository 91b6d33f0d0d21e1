"""The general figures and tables draw what a DataFrame holds, at either width."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from pytest import approx

import stepbench as sb
from stepbench.report import canvas, display, quantities
from stepbench.report.plots import dots, lines, shares


def many(series=12):
    return pd.DataFrame(
        {
            "name": f"a rather long name for the variant {n}",
            "batch": batch,
            "step_s": n * batch / 1e3,
        }
        | {"phase_forward_s": n, f"phase_own{n}_s": 1}
        for n in range(1, series + 1)
        for batch in (1, 2)
    )


def test_a_dot_stands_at_its_value_in_the_axis_unit_and_a_failure_is_a_cross():
    frame = pd.DataFrame(
        {"model": ["b", "a", "b"], "precision": ["fp32", "fp32", "fp16"], "median_s": [0.3, 0.1, 9]}
        | {"low_s": 0.05, "high_s": 0.4, "status": ["ok", "ok", "oom"]}
    )
    (axes,) = dots(frame, x="median_s", y="model", hue="precision", title="").axes
    drawn = [line for line in axes.lines if line.get_marker() == "o"]
    assert [tuple(dot.get_xydata()[0]) for dot in drawn] == [approx((300, 0)), approx((100, 2))]
    assert list(axes.lines[1].get_xdata()) == approx([50, 400])
    assert {to_hex(dot.get_color()) for dot in drawn} == {canvas.COLOURS["fp32"]}
    assert axes.get_xlabel() == "median step (ms, log scale)"
    assert [words.get_text() for words in axes.texts] == [
        "fp32: 300 ms",
        "fp32: 100 ms",
        "✕ fp16: oom",
    ]


def test_every_series_is_drawn_in_a_colour_of_its_own():
    figure = lines(many(), x="batch", y="step_s", hue="name", title="")
    drawn = [line for line in figure.axes[0].lines if len(line.get_xdata())]
    assert [list(line.get_ydata()) for line in drawn] == [approx([n, 2 * n]) for n in range(1, 13)]
    assert len({to_hex(line.get_color()) for line in drawn}) == len(figure.keys) == 12


def test_rows_with_one_name_do_not_hide_each_other():
    (axes,) = dots(many(2), x="step_s", y="name", title="").axes
    assert [line.get_ydata()[0] for line in axes.lines] == [0, 1, 2, 3]
    bars = [bar for bar in shares(many(2), y="name", title="").axes[0].patches if bar.get_width()]
    assert [bar.get_width() for bar in bars] == approx([50] * 4 + [200 / 3, 100 / 3] * 2)


@pytest.mark.parametrize("width", [canvas.WIDE, canvas.NARROW])
def test_nothing_is_cut_off(width):
    title = "A title that is far too long for one line of a figure on the screen of a phone"
    for figure in (
        dots(many(3), x="step_s", y="name", panel="batch", title=title),
        lines(many(3), x="batch", y=["step_s", "phase_forward_s"], hue="name", title=title),
        shares(many(3), y="name", panel="batch", title=title),
    ):
        figure.arrange(width)
        figure.draw_without_rendering()
        labels = [words for axes in figure.axes for words in axes.texts]
        for box in (
            *(each.get_window_extent() for each in labels),
            figure.get_tightbbox().transformed(figure.dpi_scale_trans),
        ):
            assert box.x0 >= -1 and box.x1 <= figure.bbox.x1 + 1


def test_no_rows_give_no_figure_and_a_misspelt_column_is_named():
    assert dots(many(0), x="step_s", y="name", title="") is None
    with pytest.raises(sb.InputError, match="did you mean 'step_s'"):
        lines(many(1), x="batch", y="steps_s", title="")


def test_a_table_writes_units_and_hides_the_time_of_a_wrong_result(monkeypatch):
    shown = []
    monkeypatch.setattr(display, "_emit", lambda markup, plain: shown.extend([markup, plain]))
    frame = pd.DataFrame(
        {"candidate": ["<b>", "c"], "ops": [1200, 3], "step_s": [0.0123, 1], "speedup": [2, 50]}
        | {
            "speedup_low": [1.5, 40],
            "speedup_high": [3, np.nan],
            "status": ["ok", "different-results"],
        }
    )
    display.table(frame, columns=["candidate", "ops", "step_s", "speedup"])
    assert "<b>" not in shown[0]
    assert [" ".join(line.split()) for line in shown[1].splitlines()] == [
        "variant operations step speed-up",
        "<b> 1,200 12.3 ms 2.00x (1.50x to 3.00x)",
        "c 3",
    ]


def test_awkward_numbers_are_drawn_as_they_are():
    frame = pd.DataFrame({"lr": [0.9991, 0.9992], "x": [1, 1], "y": [-1.5, 0], "name": ["a", "b"]})
    assert len(lines(frame, x="x", y="y", hue="lr", log="y", title="").keys) == 2
    (axes,) = dots(frame, x="y", y="name", title="").axes
    assert (axes.get_xscale(), [line.get_xdata()[0] for line in axes.lines]) == (
        "linear",
        [-1.5, 0],
    )
    with pytest.raises(sb.InputError, match="must hold numbers"):
        lines(frame, x="name", y="y", title="")
    (axes,) = shares(frame.assign(step_s=10, phase_a_s=[1, None]), y="name", title="").axes
    assert [words.get_text() for words in axes.texts] == ["90%", "✕ its phases are not known"]


def test_a_label_sits_by_its_dot_and_the_axis_ends_with_the_data():
    frame = pd.DataFrame({"card": ["a", "b"], "step_s": [0.1, 1], "step_s_low": [0.05, 0.99]})
    frame["step_s_high"], frame["step_s_note"] = [0.5, 1.01], [None, "a very long note indeed"]
    figure = dots(frame, x="step_s", y="card", title="")
    figure.arrange(canvas.NARROW)
    (axes,) = figure.axes
    assert [label.xy[0] for label in axes.texts] == approx([100, 1010])
    assert axes.get_xlim()[1] > 3000 and max(axes.get_xticks()) == 1000


def test_text_in_a_column_that_is_named_like_an_intervals_end_stays_text():
    frame = pd.DataFrame({"price": ["a"], "price_low": ["cheap"], "price_high": ["dear"]})
    assert quantities.written(frame, list(frame)).to_numpy().tolist() == [["a", "cheap", "dear"]]


def test_long_labels_add_no_numbers_to_the_axis():
    rows = pd.DataFrame(
        {"model": list("ab") * 3, "mode": list("xxyyzz"), "loop_s": [2e-3, 0.05] * 3}
    )
    rows["loop_s_note"] = "also timed at 2.69 ms"
    figure = dots(rows, x="loop_s", y="model", panel="mode", title="")
    ticks = figure.axes[0].get_xticks()
    assert len(ticks) and max(ticks) < 100
