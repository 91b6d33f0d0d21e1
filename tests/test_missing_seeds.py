"""The SGD, ANI, ODE and transformer pages over a stored run, with parts taken out or put in."""

import re
import shutil
from pathlib import Path

import pytest
from pytest import approx

from cells import run_cells
from stepbench.report.findings import NOT_TESTABLE
from stepbench.report.run import Listed, Run
from stepbench.results import record, store
from stepbench.workloads.transformer import SIZES

STORED = Path(__file__).with_name("frozen") / "282eb65" / "run"
NOTEBOOKS = {"sgd": "03_sgd", "ani": "04_ani", "ode": "05_ode", "transformer": "08_transformer"}
FIGURES = {
    "sgd": "update step phases mnist",
    "ani": "speedups phases batch learning",
    "ode": "solutions batch grid accuracy",
    "transformer": "mfu tokens ladder memory roofline batching published",
}
ANSWERS = {
    "sgd": "Updating the weights takes",
    "ani": "For training on molecular forces",
    "ode": "For a training step of the solver",
    "transformer": "The MFU of ordinary training is",
}


@pytest.fixture
def run(tmp_path):
    ignore = shutil.ignore_patterns("*.ipynb", "cnn-*", "scaling-*")
    return Run(shutil.copytree(STORED, tmp_path / "run", ignore=ignore))


def page(run, study, device="cpu"):
    shown = run_cells(f"{NOTEBOOKS[study]}.ipynb", run.folder, profile="quick", device=device)
    everything = " ".join([shown.text, *shown.tables, *shown.figures.values()])
    assert not re.findall(r"\b(?:nan|None|n/a)\b", everything)
    return shown


def postpone(run, prefix, chosen=lambda params: True):
    """Leave these parts' records for later, or only the chosen cases among them."""
    for part in {entry.part for entry in run.entries(prefix)}:
        listed = []
        for entry in run.part(part):
            stored = run.read(entry)
            known = {name: stored[name] for name in ("workload", "params") if name in stored}
            known["reason"] = "the time was up"
            listed.append(Listed(entry.file, False, known if chosen(known.get("params")) else None))
        run.note(part, entry.kind, listed)


@pytest.mark.parametrize(
    ("study", "part", "lost", "first"),
    [
        ("sgd", "update", "update mnist", None),
        ("sgd", "step", "step phases", "For the update alone"),
        ("sgd", "mnist", "mnist", None),
        ("ani", "data", "phases", None),
        ("ani", "step energy+force", "", "For a step on energy at"),
        ("ani", "step", "speedups phases", "Not measured: the step on forces"),
        ("ani", "batch", "batch", None),
        ("ani", "learn", "learning", None),
        ("ani", "learn reference", "", None),
        ("ode", "solutions", "solutions", None),
        ("ode", "step cosine 10", "", None),
        ("ode", "step cosine 10000", "", "Placing the grid|The grid shows"),
        ("ode", "step", "batch grid", "To solve the cosine"),
        ("ode", "race", "accuracy", None),
        ("transformer", "room", FIGURES["transformer"], r"Not measured \(postponed\)"),
        ("transformer", "train", "mfu tokens published", "With fused attention"),
        ("transformer", "ladder", "ladder", None),
        ("transformer", "inference", "roofline batching", None),
        ("transformer", "bandwidth", "roofline", None),
    ],
)
def test_a_missing_part_costs_only_what_depends_on_it(run, study, part, lost, first):
    """`first` starts the finding if the main result is what is missing."""
    postpone(run, f"{study} cpu {part}")
    shown = page(run, study)
    assert set(shown.figures) == set(FIGURES[study].split()) - set(lost.split())
    assert "the time was up" in shown.text
    assert re.match(first or ANSWERS[study], shown.finding.sentence)
    assert "postponed" in shown.finding.sentence
    if first:
        assert shown.finding.claim.verdict == NOT_TESTABLE
    else:
        assert shown.finding.figure_name == study


def test_a_race_that_lacks_a_method_has_no_winner(run):
    for precision in ("fp64", "fp32"):
        run.forget(f"ode cpu race rational {precision} solve", exactly=True)
    shown = page(run, "ode")
    cosine, rational = shown.finding.more[-1].split("To solve the rational")
    assert "solver wins" in cosine and "solver wins" not in rational
    assert "the least error of any network" not in shown.text


def test_sweeps_with_some_cases_missing(run):
    postpone(run, "transformer cpu inference", lambda params: params["batch"] == 1)
    postpone(run, "transformer cpu memory", lambda params: not params["checkpoint"])
    shown = page(run, "transformer")
    assert set(shown.figures) == set(FIGURES["transformer"].split())
    assert "at batch 1 makes" not in shown.text and "batching stops" not in shown.text
    assert shown.names["trades"].memory_share.isna().all()


def plant_comparison(run, part, source, sides):
    """Store the rounds of `source` as `part`. `sides` names the side that each new one copies."""
    stored = run.read(*run.part(source))

    def renamed(by_side):
        return {new: by_side[old] for new, old in sides.items()}

    stored |= {"sides": renamed(stored["sides"]), "periods": renamed(stored["periods"])}
    stored["rounds"] = list(map(renamed, stored["rounds"]))
    del stored["checksum"]
    store.write_record(path := run.folder / "comparisons" / f"{record.slug(part)}.json", stored)
    run.note(part, "comparisons", [(path.name, False)])


@pytest.fixture
def card(run):
    """The CPU's records under a card's name, so that the cells for a GPU run. None is a result."""
    for part in {entry.part for entry in run.entries() if " cpu " in entry.part}:
        entries = run.part(part)
        files = [(entry.file, False) for entry in entries]
        run.note(part.replace(" cpu ", " cuda:0 "), entries[0].kind, files)
    return run


def test_the_ani_page_on_a_card(card):
    sides = {"the eager step": "reference", "the CUDA graph": "fused"}
    plant_comparison(card, "ani cuda:0 graph", "ani cpu step energy 256", sides)
    shown = page(card, "ani", "cuda:0")
    assert "at batch 2,560, against the eager step: the CUDA graph is" in shown.finding.sentence


def test_the_ode_page_on_a_card(card):
    source = "ode cpu step rational 1000"
    sides = {name: name for name in ("the loop", "batched", "the rebuilt grid")}
    plant_comparison(
        card, "ode cuda:0 step rational 10000", source, sides | {"the device": "batched"}
    )
    sides = {"the eager step": "the loop", "the CUDA graph": "batched"}
    plant_comparison(card, "ode cuda:0 graph", source, sides)
    shown = page(card, "ode", "cuda:0")
    assert {"device", "grid"} <= set(shown.figures)
    assert "against batched: the device (rational, 10,000 points)" in shown.text
    assert "10,000 points), against the eager step: the CUDA graph is" in " ".join(
        shown.finding.more
    )


def test_the_transformer_page_on_a_card(card):
    source, sides = "transformer cpu ladder", {"plain": "plain", "torch.compile": "mixed precision"}
    plant_comparison(card, "transformer cuda:0 ladder", source, sides)
    sides = {"eager decoding": "plain", "the CUDA graph": "mixed precision"}
    plant_comparison(card, "transformer cuda:0 graph", source, sides)
    steps = [{"seconds": seconds, "phases": {}, "values": {}} for seconds in (30, 0.1, 0.1)]
    series = {"status": "ok", "steps": steps, "environment": {}}
    store.write_record(card.folder / "series" / "compiling.json", series)
    card.note("transformer cuda:0 compiling", "series", [("compiling.json", False)])

    shown = page(card, "transformer", "cuda:0")
    compiled = card.comparison(source)["mixed precision"].step
    paid = (30.2 - 3 * compiled.candidate) / (compiled.baseline - compiled.candidate)
    assert int(re.search(r"back after about (\d+) steps", shown.text)[1]) == approx(paid, abs=1)
    assert shown.finding.claim.why.startswith("the compiled step is")
    rate = 2 * (SIZES["1b"].weights + SIZES["1b"].cached(256)) / compiled.candidate
    share = rate / card.values("transformer cpu bandwidth")["bytes_per_s"]
    assert f"The graph uses {share:.0%} of the bandwidth" in " ".join(shown.finding.more)
