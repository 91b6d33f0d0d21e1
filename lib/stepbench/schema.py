"""The types of stored records: a case, a comparison and a series. docs/results.md explains them.

Each kind has its measured `...Fields`, which a worker or an experiment produces, and its
`...Record`, which adds what `storage` notes of every result. Times are seconds.

pydantic checks a stored case against these types. A failure has none of the measured fields and an
older record may lack some, so any may be absent. A field that is added to an inner type, such as
`Rank`, must be `NotRequired`.
"""

from typing import Annotated, Any, NotRequired

from typing_extensions import TypeAliasType, TypedDict  # pydantic needs these before Python 3.12.


class Checked:
    """Has pydantic check a value as a `kind` within `limits`. Workers thus need no pydantic."""

    def __init__(self, kind: object, **limits: float) -> None:
        self.kind, self.limits = kind, limits

    def __get_pydantic_core_schema__(self, _: object, handler: Any) -> object:
        return handler.generate_schema(self.kind) | self.limits


Amount = Annotated[float, Checked(float, ge=0, lt=1e30)]
Positive = Annotated[float, Checked(float, gt=0, lt=1e20)]
Size = Annotated[int, Checked(float, ge=0, lt=1e30)]
Count = Annotated[int, Checked(int, ge=0, lt=2**62)]
Finite = Annotated[float, Checked(float, gt=-1e300, lt=1e300)]
Plain = TypeAliasType("Plain", "str | bool | Finite | list[Plain] | None")
Settings = Annotated[dict[str, Any], Checked(dict[str, Plain])]


class Environment(TypedDict, total=False):
    """The parts of a machine's description that tables read."""

    versions: Settings
    devices: dict[str, Settings]
    cpu: str | None
    system: str | None


class Located(TypedDict):
    """The one field that a checksum leaves out."""

    environment: Annotated[dict[str, Any], Checked(Environment)]


class Stored(Located):
    """The fields of every record, whatever its kind."""

    format: int
    status: str  # ok, oom, timeout, unsupported or error
    reason: NotRequired[str]
    transient: NotRequired[bool]
    measured_at: str
    seconds: Amount  # the sampling budget
    took_s: Amount
    key: str


class Split(TypedDict):
    """The phases of a case's steps."""

    phases: dict[str, Amount]
    mean_phases: dict[str, Amount]
    loop_phases: dict[str, Amount]
    overrun: bool
    phases_match: NotRequired[bool]  # whether the marked steps were like the timed ones


class Timings(Split):
    """The timed steps of a case."""

    samples: list[Positive]
    discarded: list[float]
    free_samples: list[Positive] | None
    period: Count
    covers: list[int]
    head_start: NotRequired[bool]  # whether a DataLoader's workers were still using one up
    phase_clock: str


class Survey(TypedDict):
    """What one counted step did. The counts are None if counting failed."""

    ops: Count | None
    bytes: Size | None
    allocations: Size | None
    transfers: Size | None
    convolves: bool | None
    convolution_flops: NotRequired[int]
    flops: Size | None
    model_flops: NotRequired[Size | None]  # without recomputation and the optimizer's products
    tokens: NotRequired[Size | None]
    uncounted: NotRequired[list[str]]
    collectives: NotRequired[Count]  # operations of torch.distributed, if there were any
    dtype: str | None
    dtypes: list[str]
    tf32: bool
    device: str
    devices: list[str]
    flags: Settings
    notes: list[str]
    assumed: NotRequired[str]  # the loss, targets and optimizer that stepbench made up


class Rank(TypedDict):
    """One worker's part of a case that has several."""

    device: str
    peak_memory: Size | None
    sensors: dict[str, Any] | None


class Rerun(TypedDict):
    """A case's figures in a second process, over those in its first."""

    median: float
    loop: float | None
    paired: float | None
    own: bool  # whether it is the case that holds this record, and not another of its group


class ScriptFields(TypedDict):
    """How a script was followed. A workload's step gives them through its `script` attribute."""

    step: str  # what one step is, in words
    trains: bool
    by_call: NotRequired[bool]  # whether a step is only a call of a model, and no batch or request
    generates: NotRequired[bool]  # whether several such calls make a request
    compiled: NotRequired[bool]  # whether it uses torch.compile
    framework: NotRequired[str | None]  # Trainer or Lightning
    versions: NotRequired[str | None]  # of Python and torch, if it has its own interpreter
    samples_from: str | None
    redirected: list[str]  # the first of the files that it wrote or deleted
    redirected_count: int
    refused: NotRequired[list[str]]  # the first of those that it could not change
    refused_connections: NotRequired[int]  # the addresses that it could not reach
    enforced: bool  # whether the kernel confined it
    trackers: list[str]


class ChoreFields(TypedDict):
    """Work that a script does once in many steps."""

    place: str
    every: Positive  # steps, on average
    seconds: Amount  # each time


class CourseFields(TypedDict):
    """A script's run beyond its timed steps: its epochs, and the work between its steps."""

    epoch_steps: Positive | None
    no_epoch: str | None  # why there is none
    missed: str | None  # work that the script is known to do, and that could not be reached
    run_steps: Positive | None
    exit: str | None  # a line that may end the run or an epoch sooner
    varies: str | None  # a line that tests the epoch's number
    beside: dict[str, Amount]  # the evaluation, saving and other work, as seconds a step
    beside_error: Amount  # half the interval of their sum
    chores: list[ChoreFields]
    skipped_steps: Count  # in an epoch
    skipped_batches: Count  # in an evaluation


class Line(TypedDict):
    """A line of code that takes a part of the time outside all phases."""

    place: str  # file:line
    code: str
    share: float  # of that time
    within: str | None  # the user's line, further in, that takes most of this one's time
    of_library: NotRequired[bool]


class CaseFields(Timings, Survey):
    """What measuring one case produces."""

    flops_vary: bool | None
    build_s: float
    first_step_s: Amount | None  # None if the process had run another case
    warmup_steps: int
    peak_memory: Size | None
    memory_kind: str | None
    finite: bool | None
    items: Amount | None
    sensors: dict[str, Any] | None
    counters: Settings
    load: Amount
    disturbance: Amount
    script: NotRequired[ScriptFields]
    # The calling process adds these.
    course: NotRequired[CourseFields]
    lines: NotRequired[list[Line]]
    disturbed: NotRequired[bool]
    turns: NotRequired[list[list[float]]]  # in each, its own step time and its twin's
    twin: NotRequired[dict[str, Any]]  # the parameters in which the twin differs
    reruns: NotRequired[list[Rerun]]
    device_name: NotRequired[str | None]
    matmul_flops_per_s: NotRequired[Positive | None]
    # Only a case with several workers has these.
    ranks: NotRequired[list[Rank]]
    rank_phases: NotRequired[list[dict[str, Amount]]]  # each one's `loop_phases`
    machines: NotRequired[int]
    parallel: NotRequired[str]
    probe: NotRequired[dict[str, list[float]] | None]


class CaseRecord(Stored, CaseFields):
    """A file in a run's `results/`."""

    workload: str
    params: Settings
    identity: NotRequired[list[str]]  # see `results.namesakes`


class Check(TypedDict):
    """Whether a candidate computes what the baseline does. `same` is None if that is not known."""

    same: bool | None
    words: str
    steps: int
    late: NotRequired[bool]  # The sides agreed in the check, and differed in a timed pass.
    rates_until: NotRequired[int]  # the last step at which the optimizer's settings were compared


class Side(Survey):
    """The baseline or a candidate of a comparison."""

    build_s: float
    first_step_s: float
    step_s: float
    inherited: dict[str, Any]
    check: NotRequired[Check]  # The baseline has none.
    device_name: NotRequired[str | None]
    params: NotRequired[dict[str, Any]]
    items: NotRequired[float | None]  # Only a script has these two.
    script: NotRequired[ScriptFields]
    ranks: NotRequired[int]  # if there are several
    packages: NotRequired[dict[str, str]]  # the versions that some other side does not have
    # The bytes that it needs and that are free on each device. They are not stored.
    needs: NotRequired[dict[str, float]]
    room: NotRequired[dict[str, float]]


class SideRound(TypedDict, total=False):
    """What one side did in one round."""

    bursts: list[list[float]]
    shares: dict[str, float]
    peak_memory: int | None
    memory_kind: str | None
    nan: bool
    can_pause: bool
    stalls: float  # Only a short round has it.
    course: CourseFields  # Only a script has it.


Round = dict[str, SideRound]


class Evidence(TypedDict):
    """The rounds of a comparison, and how they were taken."""

    rounds: list[Round]
    together: bool
    even: bool
    covers: list[int]
    reach_chosen: bool
    shares_of_one_pass: NotRequired[bool]  # Then the phases have no intervals.
    periods: dict[str, int]
    stalling: list[str]
    notes: list[str]
    nan: list[str]


class ComparisonFields(Evidence):
    """What measuring a comparison produces. The first of its `sides` is the baseline."""

    sides: dict[str, Side]
    unchecked: list[str]
    disturbance: NotRequired[Amount]
    disturbed: NotRequired[bool]


class ComparisonRecord(Stored, ComparisonFields):
    """A file in a run's `comparisons/`."""

    threshold: NotRequired[float]  # with which its verdicts were given
    checksum: str


class SeriesStep(TypedDict):
    """One step of a series. `values` is the dict that the step returned."""

    seconds: float
    phases: dict[str, float]
    values: dict[str, Any]


class SeriesFields(TypedDict):
    """What measuring a series produces."""

    steps: list[SeriesStep]
    disturbance: float
    disturbed: NotRequired[bool]


class SeriesRecord(Stored, SeriesFields):
    """A file in a run's `series/`."""

    checksum: str
