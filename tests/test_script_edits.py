"""Each kind of edit that `tune --script` prints is made as it says, and the script is run."""

import ast
import re
import textwrap

import pytest

from followed import follow, write
from stepbench.tuning import changes, edits, search
from stepbench.tuning.changes import Change

pytestmark = pytest.mark.slow
TOP = """\
import time, torch
from torch.utils.data import DataLoader
from torch.optim.optimizer import register_optimizer_step_pre_hook
notes = {}
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 400
    def __getitem__(self, index):
        time.sleep(0.002)
        return {"x": torch.ones(2, 3, 3), "labels": torch.utils.data.get_worker_info() is not None}
class Net(torch.nn.Conv2d):
    def forward(self, x, labels):
        output = super().forward(x)
        notes.update(workers=bool(labels[0]), bf16=output.dtype == torch.bfloat16)
        notes.update(channels_last=self.weight.stride()[1] == 1, threads=torch.get_num_threads())
        return {"loss": output.float().sum()}
def make():
    return Net(2, 2, 3)
register_optimizer_step_pre_hook(
    lambda optimizer, *_: notes.update(fused=bool(optimizer.param_groups[0]["fused"]))
)
"""
SCRIPTS = {
    "plain": """
        net = make()
        adam = torch.optim.AdamW(net.parameters())
        loader = DataLoader(
            Rows(), 2, num_workers=1, persistent_workers=True, prefetch_factor=3
        )
        for batch in loader:
            output = net(**batch)
            output["loss"].backward()
            adam.step()
    """,
    "accelerate": """
        from accelerate import Accelerator
        net = make()
        adam = torch.optim.AdamW(net.parameters())
        loader = DataLoader(Rows(), 2)
        net, adam, loader = Accelerator().prepare(net, adam, loader)
        for batch in loader:
            output = net(**batch)
            output["loss"].backward()
            adam.step()
    """,
    "Lightning": """
        import lightning
        class Learner(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = make()
            def training_step(self, batch, _):
                output = self.net(**batch)
                return output["loss"]
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        loader = DataLoader(Rows(), 2)
        lightning.Trainer(max_epochs=1).fit(Learner(), loader)
    """,
    "Trainer": """
        from transformers import Trainer, TrainingArguments
        net = make()
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=2, optim="adamw_torch", report_to="none"
        )
        trainer = Trainer(net, arguments, train_dataset=Rows())
        trainer.train()
    """,
}


def edited(source, printed):
    """Make the printed edits as a reader would, who has only their words and line numbers."""
    tree = ast.parse(source)
    bodies = [node.body for node in ast.walk(tree) if isinstance(getattr(node, "body", 0), list)]
    for edit in printed.split("\n\n"):
        code = "\n".join(line for line in edit.splitlines() if not line.startswith("#"))
        if not (place := re.match(r"# train\.py:(\d+): (.*)", edit)):
            tree.body[-1:-1] = ast.parse(code).body
            continue
        line = int(place[1])
        assert source.splitlines()[line - 1].strip() == place[2]
        body, node = next((b, n) for b in bodies for n in b if getattr(n, "lineno", 0) == line)
        if "these arguments" in edit:
            assert re.search(r"Give (the )?(\w+)", edit)[2].replace("optimizer", "Adam") in place[2]
            new = ast.parse(f"f({code})").body[0].value.keywords
            kept = [old for old in node.value.keywords if old.arg not in {k.arg for k in new}]
            node.value.keywords = kept + new
        elif "in this block" in edit:
            body[body.index(node)] = ast.With(
                ast.parse(f"{code} pass").body[0].items, [node], lineno=0
            )
        else:
            added = ast.parse("\n" * 1000 + code).body
            body[body.index(node) + 1 : body.index(node) + 1] = added
    return ast.unparse(tree)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_edited_script_runs_as_the_tuned_one_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = TOP + textwrap.dedent(SCRIPTS[name])
    found, build = search.surveyed(write(tmp_path, source), 120)
    offered = {c.name: c for c in changes.applicable(found | {"bf16": True, "cores": 2}, 0, 0)}
    workers = "num_workers=0" if name == "plain" else "num_workers=2"
    names = workers, "prefetch_factor=4", "fused-optimizer", "channels_last", "amp-bf16"
    recipe = [*map(offered.get, names), Change("threads=3", "torch.set_num_threads(3)")]
    wanted = {"workers": name != "plain", "bf16": True, "channels_last": True, "fused": True}
    assert follow(build(recipe), 2)["notes"] == wanted | {"threads": 3}
    script = write(tmp_path, edited(source, edits.written(recipe, found)))
    assert follow(script, 2)["notes"] == wanted | {"threads": 3}


@pytest.mark.release
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_edit_that_compiles_has_the_script_run_a_compiled_model(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = TOP + textwrap.dedent(SCRIPTS[name])
    found, _ = search.surveyed(write(tmp_path, source), 120)
    recipe = [c for c in changes.applicable(found, True, True) if c.name == "compile"]
    assert not follow(write(tmp_path, source), 2)["script"]["compiled"]
    script = write(tmp_path, edited(source, edits.written(recipe, found)))
    assert follow(script, 2)["script"]["compiled"]


def test_prefetching_is_not_tried_without_workers():
    state = search._Search(None, {"loader": {"workers": 0}})
    state.visit(Change("prefetch_factor=4", loader=("prefetch_factor", 4)), 1)
    assert state.reasons == {"prefetch_factor=4": "not tried, as it needs workers"}
