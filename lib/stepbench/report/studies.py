"""Which notebooks a report executes, and with which parameters. It knows no study by name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count, product
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from stepbench import names, places
from stepbench.errors import OUT_OF_TIME, InputError, choose, duration
from stepbench.processes import machine, worker
from stepbench.report import parameters
from stepbench.report.parameters import COMPUTED, Declaration
from stepbench.report.run import key_of
from stepbench.results.record import plain, slug

SUMMARY, JOINED = "summary.ipynb", "side_by_side.ipynb"
MAX_PAGES = 200
PLURAL = ("devices", "precisions", "models", "modes")


def source(notebook: str) -> Path:
    return places.shipped("notebooks") / notebook


@cache
def shipped() -> dict[str, Declaration]:
    """Return our studies by name: the numbered notebooks that call `Study`."""
    found = map(parameters.read, sorted(source(".").glob("[0-9]*.ipynb")))
    return {each.study["name"]: each for each in found if each.study}


@dataclass
class Page:
    """One execution of a study's notebook. Only a user's own has `notebook` and `home`."""

    name: str
    title: str
    study: str
    parameters: dict[str, Any]
    failure: str | None = None
    varied: list[str] = field(default_factory=list)  # the parameters that set it apart
    notebook: str | None = None
    home: str | None = None

    @property
    def is_sound(self) -> bool:
        """Whether its fields have their types, which a manifest that was edited may not give."""
        texts = self.name, self.title, self.study, *self.varied
        optional = self.failure, self.notebook, self.home
        return (
            (type(self.parameters), type(self.varied)) == (dict, list)
            and all(type(each) is str for each in texts)
            and all(isinstance(each, str | None) for each in optional)
            and self.name == slug(self.name)
        )

    @property
    def _declared(self) -> dict[str, Any]:
        ours = None if self.notebook else shipped().get(self.study)
        return ours.study if ours else {}

    @property
    def key(self) -> str:
        """The words that start the names of its parts. The first release did not store `varied`."""
        varied = self.varied or self._declared.get("varies", ())
        return key_of(self.study, [(n, self.parameters[n]) for n in varied if n in self.parameters])

    @property
    def failed(self) -> bool:
        """Whether it failed. One that a time limit left for later has not."""
        return self.failure not in (None, OUT_OF_TIME)

    @property
    def devices(self) -> list[str]:
        """The devices that its parameters name."""
        named = self.parameters.get("devices") or [self.parameters.get("device")]
        return [name for name in named if isinstance(name, str)] if type(named) is list else []

    @property
    def optional(self) -> bool:
        return "skip_if" in self._declared

    @property
    def needs(self) -> str:
        """What it needs, if it was skipped."""
        return str(self._declared.get("needs") or "something that this machine lacks")

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be executed on this machine, which is no failure."""
        why = self.optional and resolve_name(self._declared["skip_if"])()
        return f"{self.title}: {why}" if why else None


def default_precisions(profile: str, device: str) -> list[str]:
    """Return the profile's precisions, as far as the device has them."""
    if profile == "smoke":
        return ["fp32"]
    if device == "cpu":
        return ["fp32", "fp16", "fp64", *(["amp-bf16"] if profile == "full" else [])]
    lacking = machine.describe().get("unsupported", {}).get(device, ())
    mixed = [name for name in ("amp-bf16", "amp-fp16") if name not in lacking]
    plain = [name for name in ("fp32", "fp16", "fp64", "tf32") if name not in lacking]
    return plain + (mixed if profile == "full" else mixed[:1])


def _parameter(option: str, notebook: Declaration) -> str | None:
    """Return the notebook's parameter for an option. A list may be singular or plural there."""
    spellings = [option, option.removesuffix("s")] if option in PLURAL else [option]
    return next((name for name in spellings if name in notebook.defaults), None)


def _options_for(
    notebook: Declaration, others: Sequence[Declaration], options: Mapping[str, Any]
) -> dict[str, Any]:
    def shares(each: Declaration, option: str) -> bool:
        return bool(_parameter(option, each)) and option not in each.study.get("private", ())

    own = {
        option: value
        for option, value in options.items()
        if _parameter(option, notebook)
        and (shares(notebook, option) or not any(shares(each, option) for each in others))
    }
    if check := notebook.study.get("check"):
        resolve_name(check)(own)
    return own


def _settings(
    notebook: Declaration, profile: str | None, options: Mapping[str, Any]
) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Yield each page's parameters, and the names of those that set it apart from the others."""
    defaults, varies = notebook.defaults, list(notebook.study.get("varies", ()))
    fixed: dict[str, Any] = {}
    choices: dict[str, list[Any]] = {name: [defaults[name]] for name in varies}
    if defaults.get("profile") in names.PROFILES:
        fixed["profile"] = profile or defaults["profile"]
    if isinstance(defaults.get("devices"), list) and notebook.uses_run:
        fixed["devices"] = list(map(machine.device, defaults["devices"]))
    if isinstance(defaults.get("device"), str) and notebook.uses_run:
        choices["device"] = [defaults["device"]]
    for option, value in options.items():
        default = defaults[name := _parameter(option, notebook) or option]
        takes_list = isinstance(default, list | tuple) or (
            default in (None, COMPUTED) and (name in PLURAL or notebook.uses_run)
        )
        if isinstance(value, list) and (name in varies or not takes_list):
            choices[name] = value
        else:
            fixed[name] = value
    if "device" in choices:
        choices["device"] = list(dict.fromkeys(map(machine.device, choices["device"])))
    by_profile = "precision" in varies and "precisions" not in options
    by_profile = by_profile and defaults["precision"] == "fp32"
    varied = [name for name, values in choices.items() if name in varies or len(values) > 1]
    for values in product(*choices.values()):
        chosen = dict(zip(choices, values, strict=True))
        if not by_profile:
            yield fixed | chosen, varied
            continue
        for each in default_precisions(fixed.get("profile", "quick"), chosen.get("device", "cpu")):
            yield fixed | chosen | {"precision": each}, varied


def _unused(name: str, taken: set[str], separator: str) -> str:
    """Return `name`, or a numbered one if it is taken, and take it."""
    tries = (name if n == 1 else f"{name[:70]}{separator}{n}" for n in count(1))
    taken.add(name := next(each for each in tries if each not in taken))
    return name


def plan(
    studies: Sequence[str] | None,
    profile: str | None,
    devices: Sequence[str] | None,
    precisions: Sequence[str] | None,
    options: Mapping[str, Any],
    notebooks: Sequence[Path] = (),
) -> list[Page]:
    """Return every page of a report. All names are checked here, before anything is measured.

    With `notebooks` and no `studies`, the report holds those notebooks alone.
    """
    asked = [choose("study", s, shipped()) for s in studies or (() if notebooks else shipped())]
    ours = [each for name, each in shipped().items() if name in asked]
    chosen = ours + [parameters.read(p) for p in dict.fromkeys(p.absolute() for p in notebooks)]
    if profile is not None:
        choose("profile", profile, names.PROFILES)
    precisions = list(dict.fromkeys(map(names.precision, precisions or ())))
    given = {"devices": devices or None, "precisions": precisions or None, **options}
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name in ("seconds", "timeout"):
            given[name] = duration(name, value)
        if not any(_parameter(name, each) for each in chosen):
            which = " or ".join(e.study["name"] if e in ours else e.path.name for e in chosen)
            raise InputError(f"{name} has no effect on the study {which}; leave it out")
    worker.start_server()  # It imports torch while the options are checked.
    checked = [_options_for(notebook, chosen, given) for notebook in chosen]

    pages: list[Page] = []
    study_names, page_names = set[str](), {"index", Path(JOINED).stem}
    for number, (notebook, own) in enumerate(zip(chosen, checked, strict=True)):
        stem, users = notebook.path.stem, number >= len(ours)
        declared = notebook.study.get("name", stem)
        study = _unused(key_of(declared, ()), study_names, "_")
        title = notebook.study.get("title") or declared
        if users and notebook.study and (study != key_of(declared, ()) or study in shipped()):
            title += f" ({stem})"  # It is a copy of another study.
        if "devices" in own:
            own["devices"] = list(dict.fromkeys(map(machine.device, own["devices"])))
        for values, varied in _settings(notebook, profile, own):
            words = [str(plain(values[name])) for name in varied]
            name = _unused(slug(stem, *words), page_names, "-")
            heading = f"{title}: {' '.join(words)}" if words else title
            path = str(notebook.path) if users else None
            pages.append(Page(name, heading, study, values, None, varied, path))
    if len(pages) > MAX_PAGES:
        raise InputError(
            f"a report has at most {MAX_PAGES} pages, not {len(pages)}; give fewer values"
        )
    if len({slug(page.key) for page in pages}) < len(pages):
        raise InputError("two values of an option would share a page; give each of them once")
    return pages
