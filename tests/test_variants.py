"""A reader edits the one cell that holds a study's variants, and everything follows."""

import pytest

import stepbench as sb
from cells import run_cells

pytestmark = pytest.mark.slow


def everything(shown):
    return " ".join([shown.text, *shown.tables, *shown.figures.values()])


@pytest.mark.release
def test_sgd(tmp_path):
    old = '{"temporaries": temporaries, "in-place": in_place, "foreach": foreach, "fused": fused}'
    new = """{
        "temporaries": temporaries,
        "<mine>": lambda w, g, m, *rest: in_place(w[::-1], g[::-1], m[::-1], *rest),
        "no decay": lambda w, g, m, lr, momentum, decay: in_place(w, g, m, lr, momentum, 0),
    }"""
    shown = run_cells("03_sgd.ipynb", tmp_path, [(old, new)])
    assert (len(shown.figures), len(shown.tables)) == (4, 6)
    for place in (
        *shown.figures.values(),
        *shown.tables,
        shown.finding.sentence,
        *shown.finding.more,
    ):
        assert "<mine>" in place and "no decay" in place
    checks = (
        "from the baseline: no decay. The check found the same results as the baseline's: <mine>."
    )
    assert shown.text.count(checks) == 2  # for the update alone, and for the whole step
    assert "no decay gives different results" in shown.finding.sentence
    assert "✕ different-results" in shown.figures["update"]
    assert not any(name in everything(shown) for name in ("in-place", "foreach", "fused"))
    assert "UPDATES lacks" in shown.finding.claim.why


@pytest.mark.release
def test_ani(tmp_path):
    old = '"fused": partial(by_element, backend="fused"),'
    new = """"mine": lambda species, x: by_element(species, x.clone(), "reference"),
    "stretched": lambda species, x: by_element(species, 1.0003 * x, "reference"),"""
    shown = run_cells("04_ani.ipynb", tmp_path, [(old, new)])
    assert (len(shown.figures), len(shown.tables)) == (4, 4)
    for place in (*shown.figures.values(), *shown.tables, shown.finding.sentence):
        assert "mine" in place and "stretched" in place
    assert "mine gives the same weight gradients" in shown.text
    assert "stretched gives DIFFERENT weight gradients" in shown.text
    assert "from the baseline: stretched; stretched, inputs=." in shown.text
    assert "stretched gives different results" in shown.finding.sentence
    assert "stretched (✕ different-results)" in shown.figures["batch"]
    assert (
        "fused"
        not in shown.finding.sentence + shown.figures["speedups"] + shown.figures["learning"]
    )


def test_ode(tmp_path):
    old = '{"the loop": loop, "batched": batched}'
    new = """{
        "batched": batched,
        "in chunks": lambda f, t, u: torch.vmap(f, chunk_size=4)(t, u),
        "backwards": lambda f, t, u: batched(f, t.flip(0), u),
        "broken": lambda f, t, u: 1 / 0,
    }"""
    no_race = "racer(*entry) for entry in entries", "racer(*entry) for entry in []"
    shown = run_cells("05_ode.ipynb", tmp_path, [(old, new), no_race])
    _, checks, counts = shown.tables
    for place in (shown.figures["batch"], checks, counts, shown.finding.sentence):
        assert "in chunks" in place and "backwards" in place
    assert "DIFFERENT results from the baseline: backwards." in shown.text
    assert "broken could not be measured (error)" in shown.finding.sentence
    assert shown.names["counted"].calls.dropna().tolist() == [1, 3, 1, 1]
    assert "the loop" not in everything(shown)


def test_an_optimizers_class_among_the_updates_is_refused_before_anything_is_measured(tmp_path):
    edit = '"fused": fused}', '"fused": fused, "adam": torch.optim.Adam}'
    with pytest.raises(sb.InputError, match="must be a function of"):
        run_cells("03_sgd.ipynb", tmp_path, [edit])
    assert not list(tmp_path.glob("comparisons/*"))
