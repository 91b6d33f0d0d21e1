"""Writing a recipe as the lines that make it permanent in the user's code."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stepbench.tuning import changes
from stepbench.tuning.changes import Change, Facts


class Site(NamedTuple):
    """The user's line at which something is made or called."""

    place: str  # file:line
    code: str
    direct: bool  # False if the line calls a library, which then does it


# The changes that Hugging Face's Trainer makes itself, if it is given these arguments.
TRAINING_ARGUMENTS: dict[str, dict[str, object]] = {
    "fused-optimizer": {"optim": "adamw_torch_fused"},
    "amp-bf16": {"bf16": True},
    "compile": {"torch_compile": True},
    "cuda-graphs": {"torch_compile": True, "torch_compile_mode": "reduce-overhead"},
}


def _at(site: Site | None, what: str, edit: str, code: str) -> str:
    """Write one edit as comments and code. `what` names the thing where its line is not known."""
    if site is None:
        return f"# For {what}, {edit}\n{code}"
    return f"# {site.place}: {site.code}\n#   {edit[0].upper()}{edit[1:]}\n{code}"


def _arguments(site: Site | None, what: str, options: Mapping[str, object]) -> str:
    given = ", ".join(f"{name}={value!r}" for name, value in options.items())
    how = "" if site and site.direct else ", or the call that makes it,"
    edit = f"give {what}{how} these arguments, in place of any by their names:"
    if site and "**" in site.code:
        edit = f"put these arguments among those that {what} gets with **:"
    return _at(site, what, edit, given)


def _added(change: Change, site: Site | None) -> str:
    """Return an edit that adds code, with the user's own variable for `model` or `optimizer`."""
    subject = change.subject
    found = re.match(r"([\w.]+)\s*(?::[^=]+)?=[^=]", site.code) if site else None
    if subject == "optimizer" and site and not (found and site.direct):
        return _arguments(site, "the optimizer", {"fused": True, "foreach": None})
    edit = "once it is on its device, add:" if subject == "model" else "after it, add:"
    if site and not found:
        edit = "give the model a name, such as `model`, and once it is on its device, add:"
    code = re.sub(rf"\b{subject}\b", found[1] if found else subject, change.code)
    return _at(site, f"the {subject}", edit, code)


def _for_trainer(recipe: Sequence[Change], found: Facts) -> list[str]:
    options: dict[str, object] = {
        f"dataloader_{n}": v for n, v in changes.loader_options(recipe).items()
    }
    for change in recipe:
        options |= TRAINING_ARGUMENTS.get(change.name, {})
    if "bf16" in options and found["kind"] == "cpu":
        options["use_cpu"] = True
    rest = [c for c in recipe if not c.loader and c.name not in TRAINING_ARGUMENTS]
    edit = _arguments(found["sites"]["arguments"][-1], "TrainingArguments", options)
    return ([edit] if options else []) + _for_workload(rest, found)


def _for_workload(recipe: Sequence[Change], found: Facts) -> list[str]:
    sites, parts = {name: list(dict.fromkeys(each)) for name, each in found["sites"].items()}, []
    if options := changes.loader_options(recipe):
        # A library such as accelerate copies the user's loader, with its arguments.
        own = [site for site in sites["loader"] if site and site.direct] or sites["loader"]
        parts += [_arguments(site, "the DataLoader", options) for site in own]
    for change in recipe:
        if change.autocast:
            code = f'with torch.autocast("{found["kind"]}", torch.bfloat16):'
            edit = "call the model in this block, and call .float() on its output:"
            within = f"a library calls the model under this line. There, {edit}"
            for site in sites["call"]:
                words = within if site and not site.direct else edit
                parts.append(_at(site, "the model", words, code))
        elif change.subject:
            parts += [_added(change, site) for site in sites[change.subject]]
        elif change.code:
            parts.append(f"# Once, just before the loop:\n{change.code}")
    return parts


def _for_model(recipe: Sequence[Change], mode: str, kind: str) -> list[str]:
    parts, autocast = [], changes.autocast_of(recipe)
    if setup := "\n".join(change.code for change in changes.in_order(recipe) if change.code):
        have = "`model` is on its device" + ("" if mode == "infer" else " and `optimizer` exists")
        parts.append(f"# Once, when {have}:\n{setup}")
    if not autocast:
        return parts
    dtype = "float16" if autocast == "amp-fp16" else "bfloat16"
    block = f'# In each step:\nwith torch.autocast("{kind}", torch.{dtype}):\n    '
    if mode == "infer":
        return [*parts, f"{block}output = model(x)"]
    backward, update = "loss.backward()", "optimizer.step()"
    if autocast == "amp-fp16":
        parts.append(f'scaler = torch.amp.GradScaler("{kind}")  # once')
        backward = "scaler.scale(loss).backward()"
        update = "scaler.step(optimizer)\nscaler.update()"
    block += f"loss = loss_fn(model(x), y)\n{backward}"
    return [*parts, f"{block}\n{update}" if mode == "train" else block]


def written(recipe: Sequence[Change], found: Facts) -> str:
    """Return lines to paste for a model, or a workload's edits with their lines where known."""
    if found["mode"]:
        return "\n\n".join(_for_model(recipe, found["mode"], found["kind"]))
    edits = _for_trainer if found["sites"].get("arguments") else _for_workload
    return "\n\n".join(edits(recipe, found))
