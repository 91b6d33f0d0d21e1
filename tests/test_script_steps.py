"""Finding an unmodified script's steps, phases and samples."""

import pytest

import stepbench as sb
from followed import SCRIPTS, alone, example, follow, write
from stepbench.profiling import lines
from stepbench.scripts import rhythm

pytestmark = pytest.mark.slow
TRAINING = {"forward", "backward", "optimizer", "other"}
LOADED = {"data", "transfer"}
STYLES = {
    "plain": (8, TRAINING | LOADED),
    "accumulating": (24, TRAINING | {"transfer"}),
    "adversarial": (8, TRAINING | LOADED),
    "scaled": (8, TRAINING | LOADED),
    "closure": (8, TRAINING),
    "by_hand": (16, TRAINING - {"optimizer"} | LOADED),
    "inference": (8, {"forward", "other"} | LOADED),
    "with_lightning": (8, TRAINING | LOADED),
}


@pytest.mark.parametrize("name", STYLES)
def test_each_step_is_one_of_the_scripts_own(name, tmp_path, monkeypatch):
    """The script's own record of its losses, from a run without stepbench, is the reference."""
    monkeypatch.setenv("STEPS", "80")  # A script's own variables would give it a fork server too.
    samples, phases = STYLES[name]
    steps = follow(example(name), 70)["steps"]
    own = alone(name, 70, tmp_path)["losses"]
    assert [step["result"] for step in steps] == pytest.approx(own, rel=1e-5, abs=1e-6)
    assert {step["items"] for step in steps[1:]} == {samples}
    assert set(steps[5]["phases"]) == phases


@pytest.mark.parametrize(
    "part", ["step", *(pytest.param(p, marks=pytest.mark.release) for p in ("model", "update"))]
)
def test_compiled_code_gets_no_further_graph_break_or_recompilation(part, tmp_path, monkeypatch):
    monkeypatch.setenv("PART", part)
    monkeypatch.setenv("BACKEND", "aot_eager")
    found, own = follow(example("compiled"), 12), alone("compiled", 12, tmp_path)
    assert own["notes"][0] > 0 and found["notes"] == own["notes"]
    assert [step["result"] for step in found["steps"]] == pytest.approx(own["losses"], rel=1e-5)
    assert set(found["steps"][5]["phases"]) >= TRAINING


def test_trainer_has_a_step_for_each_update_and_its_checkpoints_are_redirected(tmp_path):
    found = follow(sb.script(SCRIPTS / "with_trainer.py", "--save-steps=3", cwd=tmp_path), 10)
    assert {step["items"] for step in found["steps"][1:]} == {16}
    assert "out/checkpoint-9/model.safetensors" in found["script"]["redirected"]
    assert not any("checkpoint-3" in name for name in found["script"]["redirected"])
    assert list(tmp_path.iterdir()) == []


TIMED = """
    import torch, stepbench as sb
    from torch.utils.data import DataLoader
    now = 0
    def spend(ticks):
        global now
        now += ticks
    class Rows(torch.utils.data.Dataset):
        def __len__(self): return 10
        def __getitem__(self, index): return spend(1) or torch.ones(3)
    class Net(torch.nn.Linear):
        def forward(self, x): return spend(10) or super().forward(x)
    class Update(torch.optim.SGD):
        def step(self, closure=None):
            closure and closure()
            spend(1000)
    model = Net(3, 1)
    model.bias.register_hook(lambda _: spend(100))
    optimizer, loader = Update(model.parameters(), 0.1), DataLoader(Rows(), 4)
"""


def timed(folder, loop, steps=6):
    taken = follow(write(folder, TIMED + loop), steps)["steps"]
    return [({n: s for n, s in step["phases"].items() if s}, step["items"]) for step in taken]


def test_time_goes_to_the_right_phase_and_a_small_last_batch_counts_as_it_is(tmp_path):
    loop = """
    while True:
        for x in loader:
            def closure():
                model(x).sum().backward()
                spend(7)
            optimizer.step(closure)
            spend(20)
    """
    rest = {"forward": 10, "backward": 100, "optimizer": 1000, "other": 27}
    assert timed(tmp_path, loop) == [({"data": n} | rest, n) for n in (4, 4, 2, 4, 4, 2)]


def test_a_scripts_own_marks_keep_their_time_even_across_a_pause(tmp_path):
    loop = """
    teacher = Net(3, 1)
    while True:
        with sb.phase("teacher"):
            spend(5)
            target = teacher(torch.ones(4, 3))
        (model(torch.ones(4, 3)) - target.detach()).sum().backward()
        optimizer.step()
    """
    wanted = {"teacher": 15, "forward": 10, "backward": 100, "optimizer": 1000}
    assert [phases for phases, _ in timed(tmp_path, loop)[1:]] == [wanted] * 5


def test_an_evaluation_is_neither_forward_nor_data_and_its_samples_do_not_count(tmp_path):
    loop = """
    while True:
        for x in loader:
            model.train()(x).sum().backward()
            optimizer.step()
        with torch.no_grad():
            for x in loader:
                model.eval()(x)
    """
    phases, items = timed(tmp_path, loop)[3]
    assert phases == {"data": 4, "forward": 10, "backward": 100, "optimizer": 1000, "other": 40}
    assert items == 4


def test_an_optimizer_that_steps_now_and_then_does_not_split_a_step(tmp_path):
    loop = """
    other = Update(Net(3, 1).parameters(), 0.1)
    for number in range(1, 1000):
        model(torch.ones(4, 3)).sum().backward()
        optimizer.step()
        if number % 5 == 0:
            other.step()
    """
    spent = [phases["optimizer"] for phases, _ in timed(tmp_path, loop, 10)]
    assert spent == [1000, 1000, 1000, 1000, 2000] * 2


UNCOUNTED = {
    "sequence first": ("m = torch.nn.GRU(3, 3)", "m(torch.ones(35, 20, 3))[0].sum().backward()"),
    "two views": ("m = torch.nn.Linear(3, 3)", "(m(x) - m(x + 1)).sum().backward()"),
    "no module": ("m = torch.nn.Linear(3, 3)", "(x @ m.weight).sum().backward()"),
}


@pytest.mark.parametrize("name", UNCOUNTED)
def test_samples_are_missing_where_nothing_shows_them(name, tmp_path):
    setup, passes = UNCOUNTED[name]
    code = (
        f"import torch\nx = torch.ones(5, 3)\n{setup}\no = torch.optim.SGD(m.parameters(), 0.1)\n"
    )
    found = follow(write(tmp_path, f"{code}while True:\n    {passes}\n    o.step()"), 3)
    assert [step["items"] for step in found["steps"]] == [None] * 3


def test_lazy_modules_can_still_be_moved_inside_the_loop(tmp_path):
    loop = """
    while True:
        torch.nn.LazyLinear(2).to("cpu")
        model(torch.ones(4, 3)).sum().backward()
        optimizer.step()
    """
    assert timed(tmp_path, loop)[2][0]["forward"] == 10


def test_a_module_runs_with_its_arguments_and_relative_imports(tmp_path):
    write(tmp_path, "SIZE = 3", "project/sizes.py")
    code = """
    import sys, torch
    from .sizes import SIZE
    model, notes = torch.nn.Linear(SIZE, 1), [__name__, *sys.argv[1:]]
    for _ in range(50):
        model(torch.ones(int(sys.argv[2]), SIZE))
    """
    write(tmp_path, code, "project/run.py")
    found = follow(sb.script("-m", "project.run", "--batch", 6, cwd=tmp_path), 3)
    assert (found["notes"], found["steps"][1]["items"]) == (["__main__", "--batch", "6"], 6)


def test_a_ddp_script_runs_on_two_workers_and_says_so_on_one():
    found = sb.measure(example("distributed"), 0.2, workers=2, timeout=120)
    assert (found.details["items"], found.details["parallel"]) == (16, "DDP")
    assert set(found.phases) >= TRAINING
    with pytest.raises(sb.MeasurementError, match="put `torchrun --nproc-per-node 2` before it"):
        sb.measure(example("distributed"))


def test_a_long_loop_without_training_is_inference_only_if_no_optimizer_waits():
    events = [rhythm.Event("forward", n, 0, "Net", 5, True) for n in range(1, 9)]
    assert rhythm.find(events, 0, None, 1, False) is None
    assert (
        rhythm.find(events, 1, None, 60, False) is rhythm.find(events, 0, "train", 60, True) is None
    )
    assert rhythm.find(events, 0, None, 60, False) == rhythm.find(events, 1, "infer", 0, False)
    assert rhythm.find(events, 0, None, 60, False).words == "one call of Net"


def test_time_outside_the_phases_is_blamed_on_the_loops_own_lines(tmp_path):
    (file := tmp_path / "a.py").write_text("main()\nmodel(x)\nlog()\nsave()\n  sleep()\n")
    top, library = ((str(file), 1),), (lines.__file__.replace("stepbench", "site-packages"), 9)
    marked = [(*top, (str(file), 2), library), (*top, (str(file), 6), library)]
    samples = [((*top, (str(file), 3), (str(file), 5), library), 0.6)]
    samples += [((*top, (str(file), 4)), 0.39), ((*top, (str(file), 2)), 0.01)]
    found = lines.blame(samples, marked)
    assert [(line["code"], line["share"]) for line in found] == [("log()", 0.6), ("save()", 0.39)]
    assert found[0]["within"].endswith("a.py:5") and found[1]["within"] is None


COUNTED = """
    import itertools, torch
    from torch.utils.data import DataLoader
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    def loader(size, batches=99): return DataLoader(torch.ones(size * batches, 3), size)
    def update(loss): loss.sum().backward(), optimizer.step()
"""
LOOPS = {
    "a second loader after the first forward pass": """
    more = iter(loader(3))
    for x in loader(4):
        update(model(x).sum() + model(next(more)).sum())
    """,
    "an evaluation that calls no module": """
    for number, x in enumerate(loader(7)):
        update(model.forward(x))
        if number % 3 == 2:
            [model.forward(x) for x in loader(50, 2)]
    """,
    "an evaluation while a batch is fetched ahead": """
    for number, (x, _) in enumerate(itertools.pairwise(loader(7))):
        update(model(x))
        for x in loader(50, 2) if number % 3 == 2 else ():
            with torch.no_grad():
                model(x)
    """,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_steps_samples_are_the_batches_that_it_trains_on(name, tmp_path):
    steps = follow(write(tmp_path, COUNTED + LOOPS[name]), 12)["steps"]
    assert [step["items"] for step in steps] == [7] * 12


def test_a_batch_that_takes_many_calls_is_one_step_of_inference(tmp_path):
    write(tmp_path, COUNTED + "    for x in loader(4): [model(x) for token in range(8)]")
    found = follow(sb.script("train.py", cwd=tmp_path, mode="infer"), 3)
    assert found["script"]["step"] == "inference on one batch" and found["steps"][2]["items"] == 4


FED = """
import itertools, torch
from torch.utils.data import DataLoader
loader = DataLoader(torch.randn(9600, 8), 8)
class Pooling(torch.nn.Linear):
    def forward(self, x): return super().forward(x).view(8, -1)
model = {}(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
rows = (row for batch in loader for row in batch)
for parts in {}:
    optimizer.zero_grad()
    sum(model(x).sum() for x in parts).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("model", "parts", "samples"),
    [
        (
            "torch.nn.Linear",
            "([torch.stack([*itertools.islice(rows, 12)])] for _ in range(99))",
            None,
        ),
        ("torch.nn.Linear", "([x[:3]] for x in loader)", None),
        ("torch.nn.Linear", "([x.repeat(2, 1)] for x in loader)", None),
        ("torch.nn.Linear", "(x.split(3) for x in loader)", 8),
        ("torch.nn.Linear", "([x, -x] for x in loader)", 8),
        ("torch.nn.Linear", "([x.expand(5, 8, 8)] for x in loader)", 8),
        ("Pooling", "([x.repeat(7, 1)] for x in loader)", 8),
    ],
    ids=["regrouped", "filtered", "doubled", "in parts", "two views", "sequence first", "graphs"],
)
def test_samples_are_counted_only_if_the_loader_and_the_model_agree(
    model, parts, samples, tmp_path
):
    found = follow(write(tmp_path, FED.format(model, parts)), 8)
    assert {step["items"] for step in found["steps"][1:]} == {samples}


def test_a_forward_that_is_called_by_its_name_is_the_forward_pass(tmp_path):
    loop = """
    class Outer(torch.nn.Sequential):
        def forward(self, x): return spend(30) or self[0](x)
    outer = Outer(model)
    while True:
        outer.forward(torch.ones(4, 3)).sum().backward()
        optimizer.step()
    """
    wanted = {"forward": 40, "backward": 100, "optimizer": 1000}, 4
    assert timed(tmp_path, loop)[2:] == [wanted] * 4


def test_a_forward_pass_that_is_not_found_is_not_near_zero(tmp_path):
    loop = """
    class Loss(torch.nn.Module):
        def forward(self, x): return spend(1) or x.sum()
    loss = Loss()
    while True:
        loss(spend(50) or torch.ones(4, 3) @ model.weight.T + model.bias).backward()
        optimizer.step()
    """
    assert timed(tmp_path, loop)[-1][0] == {"other": 51, "backward": 100, "optimizer": 1000}
