"""A script's epoch and whole run from a few of its steps.

The scripts keep their own time in `now`, so every figure is exact. The reference is the same script
run to its end without stepbench.
"""

import os
import runpy
import sys
import textwrap
from statistics import fmean

import pytest

import stepbench as sb
from followed import write
from stepbench.errors import Skipping
from stepbench.jobs import remote
from stepbench.processes.packing import pack, prepared
from stepbench.processes.worker import Worker
from stepbench.timing import shares
from stepbench.timing.clock import Clock

pytestmark = pytest.mark.slow
TOP = """\
import itertools, torch
from torch.utils.data import DataLoader
from tqdm import tqdm
now = updates = 0
def spend(ticks):
    global now
    now += ticks / 1000
class Net(torch.nn.Linear):
    def forward(self, x):
        spend(10 if torch.is_grad_enabled() else 3)
        return super().forward(x)
class Slow:
    def __reduce__(self): return spend(700) or (int, ())
model, X = Net(3, 1), torch.ones(2, 3)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
def loader(batches, **options): return DataLoader(torch.ones(2 * batches, 3), 2, **options)
train, held = loader(600), loader(400)
def update(x=X):
    global updates
    updates += 1
    optimizer.zero_grad(), model.train()(x).sum().backward(), optimizer.step()
def evaluate(batches=held):
    with torch.no_grad():
        return [model.eval()(x) for x in batches]
def save(): torch.save(Slow(), "last.pt")
"""


def _estimate(launch, steps):
    step, clock = launch(), Clock(now=lambda: sys.modules["__main__"].now)
    step.follow(clock, Skipping(), 0.02)
    clock.warm(step)
    step_s = fmean(sample.seconds for sample in clock.flow(step, steps))
    course = step.course(step, 0)
    return course | {"step_s": step_s, "taken": step.steps_taken, "script": step.script()}


def estimate(script, steps=20):
    launch = prepared(script, {})
    payload = pack(_estimate, {"launch": launch, "steps": steps})
    payload.start = launch.worker_start
    with Worker(payload) as worker:
        found = worker.call(remote.case.value, payload, timeout=300)
    each = found["step_s"] + sum(found["beside"].values())
    return found | {"run_s": found["run_steps"] and found["run_steps"] * each}


def _whole(folder):
    os.chdir(folder)
    return runpy.run_path("train.py", run_name="__main__")["now"]


def real_run_s(folder):
    payload = pack(_whole, {"folder": str(folder)})
    with Worker() as worker:
        return worker.call(remote.case.value, payload, timeout=300)


def script_of(folder, loop, top=TOP):
    return write(folder, top + textwrap.dedent(loop))


def _phases_at_each_place(launch, limit):
    """Split 5 timed steps, starting at each place in an epoch of 12, and so at its end too."""
    step, clock = launch(), Clock(now=lambda: sys.modules["__main__"].now)
    step.follow(clock, Skipping(False, False), 0)
    clock.warm(step)
    clock.flow(step, 30)
    found = []
    for place in range(12):
        clock.flow(step, (place - step.steps_taken) % 12)
        step._course._marked.clear()  # as in a process that has marked no step yet
        times = [sample.seconds for sample in clock.flow(step, 5)]
        found.append(shares.after(clock, step, shares.Unmarked(times, times, 1), limit))
    return found


@pytest.mark.parametrize("limit", [None, 1])
def test_marked_steps_that_fall_on_an_epochs_end_do_not_stand_for_the_timed_ones(limit, tmp_path):
    loop = "for epoch in range(99):\n    for x in loader(12):\n        update(x)\n    save()"
    top = TOP.replace("spend(10 if", "spend(100 if")  # Only one such step is marked.
    launch = prepared(script_of(tmp_path, loop, top), {})
    payload = pack(_phases_at_each_place, {"launch": launch, "limit": limit})
    payload.start = launch.worker_start
    with Worker(payload) as worker:
        found = worker.call(remote.case.value, payload, timeout=300)
    right = [each["loop_phases"].get("forward") == pytest.approx(0.1) for each in found]
    assert right == [each["phases_match"] for each in found]
    assert any(right) and all(right) is (limit is None)


# Each loop, and the steps in its epoch.
LOOPS = {
    "plain": (600, """
        for epoch in range(3):
            for x in train:
                update(x)
            evaluate(), save()"""),
    "one epoch": (600, """
        for epoch in range(1):
            for x in train:
                update(x)
            evaluate(), save()"""),
    "no outer loop": (600, "for x in train:\n    update(x)"),
    "evaluation at the last index": (600, """
        for epoch in range(3):
            for i, x in enumerate(tqdm(train)):
                update(x)
                if i + 1 == len(train):
                    evaluate()"""),
    "functions": (600, """
        def one_epoch():
            for i, x in tqdm(enumerate(train), total=len(train)):
                update(x)
        for epoch in range(3):
            one_epoch(), evaluate(train), save()"""),
    "accumulation": (150, """
        for epoch in range(3):
            for i, x in enumerate(train):
                model.train()(x).sum().backward()
                if (i + 1) % 4 == 0:
                    optimizer.step(), optimizer.zero_grad()
            evaluate()"""),
    "several updates a batch": (1800, """
        for epoch in range(2):
            for x in train:
                for _ in range(3):
                    update(x)
            evaluate()"""),
    "no loader": (500, """
        for epoch in range(3):
            for start in range(0, 1000, 2):
                update()
                if start + 2 == 1000:
                    save()
            evaluate([X] * 50)"""),
    "a generator around the loader": (600, """
        def batches():
            for x in train:
                yield x
        for epoch in range(3):
            for x in batches():
                update(x)
            evaluate()"""),
    "a part of the loader": (100, """
        for epoch in range(4):
            for x in itertools.islice(train, 100):
                update(x)
            evaluate()"""),
    "a fixed count from an endless loader": (200, """
        endless = itertools.chain.from_iterable(itertools.repeat(train))
        for epoch in range(3):
            for _ in range(200):
                update(next(endless))
            evaluate()"""),
    "one loop for both phases": (600, """
        for epoch in range(3):
            for phase in ("train", "test"):
                for x in train if phase == "train" else held:
                    update(x) if phase == "train" else evaluate([x])
            save()"""),
    "folds": (100, """
        for fold in range(3):
            for epoch in range(5):
                for x in loader(100):
                    update(x)
                save()
            evaluate()"""),
    "chores by epoch": (100, """
        for epoch in range(1, 13):
            for x in loader(100):
                update(x)
            if epoch % 3 == 0:
                evaluate()
            if not epoch % 6:
                save()"""),
    "chores by step": (600, """
        for epoch in range(3):
            for i, x in enumerate(train):
                update(x)
                if i % 100 == 99:
                    spend(200)
                if updates % 250 == 0:
                    evaluate()
                    if updates % 500 == 0:
                        save()
                if (i + 1) % 1000 == 0:
                    spend(10**6)"""),
    "chores in helpers": (600, """
        class Callback:
            def on_step(self):
                if updates%300 == 0:
                    evaluate()
            def on_epoch(self, epoch):
                if (epoch + 1) % 3 == 0:
                    save()
        for epoch in range(6):
            for x in train:
                update(x), Callback().on_step()
            Callback().on_epoch(epoch)"""),
    "chores with further conditions": (300, """
        for epoch in range(3):
            for i, x in enumerate(train):
                model.train()(x).sum().backward()
                if synced := i % 2:
                    optimizer.step()
                    updates += 1
                if updates % 150 == 0 and synced:
                    save()
                is_due = i > 0 and i % 400 == 0
                if is_due:
                    evaluate()
                if updates % 100 == 0 and X is None:
                    spend(10**6)
                if (7 + 70 * (i % 3)) % 64 == 0:
                    spend(10**6)"""),
    "an inner while": (500, """
        def one_epoch():
            at = 0
            while at < 1000:
                update()
                at += 2
        for epoch in range(3):
            one_epoch(), evaluate()"""),
    "an evaluation with a limit": (600, """
        def validate(limit=None):
            for i, x in enumerate(held):
                if limit is not None and i >= limit:
                    break
                evaluate([x])
        for epoch in range(3):
            for x in train:
                update(x)
            validate(50), validate()
            evaluate(x for _, x in zip(range(30), held))"""),
    "a slice of an evaluation": (600, """
        for epoch in range(3):
            for x in train:
                update(x)
            first = itertools.islice(held, 50)
            evaluate(first)"""),
    "a metric of each prediction": (600, """
        for epoch in range(4):
            for x in train:
                update(x)
            spend(100 + 9 * len(evaluate()))"""),
    "workers": (600, """
        train, held = (loader(n, num_workers=2, persistent_workers=True) for n in (600, 400))
        for epoch in range(2):
            for x in train:
                update(x)
            evaluate(held)"""),
    "workers with a long queue": (600, """
        kind = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
        kind._get_data = lambda self, plain=kind._get_data: spend(5) or plain(self)
        train = loader(600, num_workers=1, prefetch_factor=32, persistent_workers=True)
        for epoch in range(3):
            for x in train:
                update(x)"""),
    "short epochs": (12, """
        for epoch in range(30):
            for x in loader(12):
                update(x)
            evaluate()"""),
    "epochs of a few steps": (4, """
        for epoch in range(100):
            for x in loader(4):
                update(x)
            evaluate(loader(5))"""),
    "no epochs": (None, """
        for step in range(1, 2001):
            update()
            if step % 500 == 0:
                evaluate([X] * 100), save()"""),
    "a break at an index": (300, """
        for epoch in range(3):
            for i, x in enumerate(train):
                if i == 300:
                    break
                update(x)
            evaluate()"""),
    "a break by a counter": (200, """
        for epoch in range(3):
            seen = 0
            for x in train:
                update(x)
                seen += len(x)
                if X is not None and seen >= 400:
                    break
            evaluate()"""),
    "a limit of the run's steps": (600, """
        def fit():
            while True:
                for x in train:
                    update(x)
                    if updates > 1499:
                        return
        fit()"""),
    "a limit within the first epoch": (None, """
        for epoch in range(3):
            for x in train:
                update(x)
                if 250 <= updates:
                    break
            if updates >= 250:
                break"""),
    "a while loop": (None, "while updates < 700:\n    update()"),
    "a run within its first epoch": (None, "for _, x in zip(range(200), train):\n    update(x)"),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOPS)
def test_the_whole_run_takes_what_a_real_one_does(name, tmp_path):
    steps, loop = LOOPS[name]
    found = estimate(script_of(tmp_path, loop))
    assert (found["epoch_steps"], found["missed"]) == (steps, None)
    assert found["taken"] < 100
    assert found["run_s"] == pytest.approx(real_run_s(tmp_path), rel=0.002)


def test_an_epochs_parts_are_told_apart_and_what_was_skipped_is_counted(tmp_path):
    found = estimate(script_of(tmp_path, LOOPS["plain"][1] + ", spend(50)"))
    parts = {name: 600 * seconds for name, seconds in found["beside"].items()}
    assert parts == pytest.approx({"evaluation": 1.2, "saving": 0.7, "other": 0.05})
    assert found["step_s"] == pytest.approx(0.01)
    assert 590 < found["skipped_steps"] < 600 and 380 < found["skipped_batches"] < 400
    assert found["script"]["redirected"] == ["last.pt"] and not (tmp_path / "last.pt").exists()


def test_an_evaluation_is_cut_short_if_its_limit_is_off(tmp_path):
    assert estimate(script_of(tmp_path, LOOPS["an evaluation with a limit"][1]))["skipped_batches"]


def test_a_line_that_tests_the_epochs_number_is_named(tmp_path):
    loop = LOOPS["plain"][1].replace("evaluate(), save()", "if epoch + 1 > 2: evaluate()")
    assert estimate(script_of(tmp_path, loop))["varies"] == f"train.py:{TOP.count(chr(10)) + 5}"


def test_what_only_the_first_end_costs_is_left_out(tmp_path):
    found = estimate(script_of(tmp_path, LOOPS["plain"][1] + ", spend(5000 * (epoch == 0))"))
    assert 600 * sum(found["beside"].values()) == pytest.approx(1.9)


# Each loop, words of the reason, and whether work that it is known to do is missing.
WITHOUT = {
    "endless": ("for x in itertools.cycle(train):\n    update(x)", "not started again", False),
    "no length": ("""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return itertools.repeat(X[0])
        for x in DataLoader(Stream(), 2):
            update(x)""", "has no length", False),
    "left early": ("""
        for epoch in range(9):
            for i, x in enumerate(train):
                if i / len(train) >= 0.5:
                    break
                update(x)""", "before the end", True),
    "two loops": ("""
        for epoch in range(9):
            for x in train:
                update(x)
            for x in held:
                update(x)""", "other steps follow", True),
}  # fmt: skip


@pytest.mark.parametrize("name", WITHOUT)
def test_there_is_no_epoch_where_none_can_be_shown(name, tmp_path):
    loop, reason, missed = WITHOUT[name]
    found = estimate(script_of(tmp_path, loop))
    assert found["epoch_steps"] is found["run_steps"] is None
    assert reason in found["no_epoch"] and bool(found["missed"]) == missed


FRAMEWORK = TOP.replace("train, held = loader(600), loader(400)", "")
LIGHTNING = """
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model
        def training_step(self, x, _): return self.model(x).sum()
        def validation_step(self, x, _): self.model(x)
        def on_save_checkpoint(self, _): spend(700)
        def configure_optimizers(self): return optimizer
    quiet = dict(logger=False, enable_progress_bar=False, num_sanity_val_steps=0)
    lightning.Trainer(max_epochs=4, **quiet, {}).fit(Learner(), loader(120), loader(80))
"""
TRAINER = """
    from transformers import Trainer, TrainingArguments
    class Learner(Net):
        def forward(self, x, labels): return dict(loss=super().forward(x).sum())
        def state_dict(self, *args, **options): return spend(700) or super().state_dict()
    rows = [dict(x=X[0], labels=0)] * 240
    sizes = dict(per_device_train_batch_size=2, per_device_eval_batch_size=2, report_to="none")
    arguments = TrainingArguments("out", num_train_epochs=4, **sizes, {})
    Trainer(Learner(3, 1), arguments, train_dataset=rows, eval_dataset=rows[:160]).train()
"""
ACCELERATE = """
    from accelerate import Accelerator
    accelerator = Accelerator({})
    model, optimizer, train, held = accelerator.prepare(model, optimizer, loader(120), loader(80))
    for epoch in range(4):
        for i, x in enumerate(train):
            with accelerator.accumulate(model):
                accelerator.backward(model.train()(x).sum())
                optimizer.step(), optimizer.zero_grad()
        evaluate(held), save()
"""
FRAMEWORKS = {
    "Lightning": (LIGHTNING, "", 120),
    "Lightning, accumulating": (LIGHTNING, "accumulate_grad_batches=2, limit_train_batches=90", 45),
    "Lightning, validating a part": (LIGHTNING, "limit_val_batches=0.5", 120),
    "Lightning, not validating": (LIGHTNING, "limit_val_batches=0", 120),
    "Lightning, validating often": (LIGHTNING, "val_check_interval=0.25", 120),
    "Lightning, validating seldom": (LIGHTNING, "check_val_every_n_epoch=2", 120),
    "Lightning, by step": (LIGHTNING, "callbacks=ModelCheckpoint(every_n_train_steps=80)", 120),
    "Trainer": (TRAINER, "eval_strategy='steps', eval_steps=80, save_steps=160", 120),
    "Trainer, by epoch": (
        TRAINER,
        "eval_strategy='epoch', save_strategy='epoch', gradient_accumulation_steps=2",
        60,
    ),
    "accelerate": (ACCELERATE, "gradient_accumulation_steps=2", 60),
}  # fmt: skip


@pytest.mark.parametrize(
    "name", [n if "," not in n else pytest.param(n, marks=pytest.mark.release) for n in FRAMEWORKS]
)
def test_a_frameworks_run_takes_what_a_real_one_does(name, tmp_path):
    code, arguments, steps = FRAMEWORKS[name]
    top = FRAMEWORK.replace("batches=held", "batches")
    found = estimate(script_of(tmp_path, code.format(arguments), top), 8)
    assert (found["epoch_steps"], found["missed"]) == (steps, None)
    assert found["taken"] < 60 and found["beside"]["saving"] > 0
    assert (found["beside"]["evaluation"] > 0) == ("not validating" not in name)
    assert found["run_s"] == pytest.approx(real_run_s(tmp_path), rel=0.002)


def test_a_script_that_counts_its_predictions_is_evaluated_in_full(tmp_path):
    loop = LOOPS["plain"][1].replace("evaluate(), save()", "assert len(evaluate()) == 400")
    found = sb.measure(script_of(tmp_path, loop), 0.002)
    assert (found.steps_per_epoch, found.details["course"]["skipped_batches"]) == (600, 0)


def test_a_script_that_fails_when_steps_are_skipped_has_no_epoch_and_says_why(tmp_path):
    loop = """
    for epoch in range(1, 9):
        for x in loader(10**6):
            update(x)
        assert updates == epoch * 10**6, "too few"
    """
    found = sb.measure(script_of(tmp_path, loop), 0.05)
    assert found.epoch_s is found.steps_per_epoch is None
    assert "fails when steps are skipped (AssertionError: too few)" in repr(found)


REQUESTS = """
    with torch.no_grad():
        for request in range({}):
            for token in range(7):
                model(X)
"""


def test_a_step_of_generation_is_a_request_if_there_are_enough(tmp_path):
    top = TOP.replace("optimizer = torch.optim.SGD(model.parameters(), 1e-3)", "")
    many = estimate(script_of(tmp_path, REQUESTS.format(50), top))
    assert (many["step_s"], many["run_steps"]) == (pytest.approx(0.021), 50)
    assert "one request" in many["script"]["step"] and not many["script"]["by_call"]
    few = estimate(script_of(tmp_path, REQUESTS.format(6), top))
    assert (few["step_s"], few["run_steps"]) == (pytest.approx(0.003), 42)
    assert few["script"]["by_call"] and few["epoch_steps"] is None
