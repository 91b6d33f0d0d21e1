"""The user's lines: which they are, their names, and which take the time outside all phases.

A thread samples the stack for that, in a worker. The tracer would slow a Python loop so much that
it could not cover all the timed steps. Every mark waits for the devices, so a line that only waits
for an earlier phase's kernels is not blamed for them.
"""

import linecache
import sys
import threading
import time
from collections import defaultdict
from functools import reduce
from itertools import takewhile
from traceback import walk_stack
from types import FrameType

from stepbench import inputs, text
from stepbench.inputs import name_of
from stepbench.jobs.built import continued
from stepbench.schema import Line
from stepbench.timing import lockstep, phases

PROMPTS = ("<stdin", "<python-input", "<ipython-input")  # Other such names are of generated code.
INTERVAL_S = 0.001
MAX_LINES, MIN_SHARE = 5, 0.05
MAX_MARKED_STACKS = 400

Place = tuple[str, int]
Stack = tuple[Place, ...]  # the outermost frame first


def _stack(frame: FrameType) -> Stack:
    places = [(each.f_code.co_filename, number or 0) for each, number in walk_stack(frame)]
    return tuple(reversed(places))


def _common(ours: Stack, theirs: Stack) -> Stack:
    return tuple(a for a, _ in takewhile(lambda p: p[0] == p[1], zip(ours, theirs, strict=False)))


def is_users(file: str) -> bool:
    """Whether the user has written the code in this file, and no library or compiler."""
    if file.startswith("<"):
        return file.startswith(PROMPTS)
    return "/torchinductor_" not in file and inputs.is_users(file)


def code_of(place: Place, source: list[str] | None = None) -> str:
    """Return the start of a line. A notebook cell's `source` is not in the worker's files."""
    file, number = place
    line = "".join((source or linecache.getlines(file))[number - 1 : number])
    return text.anonymous(line.strip())[:70]


def open_phases(marks: list[phases.Mark]) -> list[str]:
    """Return the innermost open phase before the first mark, and after each."""
    opened, found = [phases.OTHER], [phases.OTHER]
    for name, _ in marks:
        opened = [*opened, name] if name else opened[:-1] or opened
        found.append(opened[-1])
    return found


def blame(samples: list[tuple[Stack, float]], marked: list[Stack]) -> list[Line]:
    """Share out the samples' seconds among the lines of the loop's body.

    The frames that all `marked` stacks have in common hold the loop, and are not to blame.
    """
    around = reduce(_common, marked) if marked else ()
    spent: dict[Place, dict[Place, float]] = defaultdict(lambda: defaultdict(float))
    for stack, seconds in samples:
        shared = len(_common(around, stack))
        body = [each for each in stack[shared:] if not each[0].startswith(inputs.PACKAGE)]
        if shared and body:
            own = [each for each in body if is_users(each[0])] or body[:1]
            spent[own[0]][own[-1]] += seconds
    total = sum(seconds for _, seconds in samples)
    lines: list[Line] = []
    for place, inner in sorted(spent.items(), key=lambda each: -sum(each[1].values())):
        seconds, most = sum(inner.values()), max(inner, key=inner.__getitem__)
        if seconds >= MIN_SHARE * total:
            within = name_of(most) if most != place and inner[most] > seconds / 2 else None
            code, share = code_of(place), seconds / total
            lines.append(Line(place=name_of(place), code=code, share=share, within=within))
            if not is_users(place[0]):
                lines[-1]["of_library"] = True
    return lines[:MAX_LINES]


def take(payload: bytes, first: int, count: int) -> list[Line]:
    """Sample that many of a script's steps, from the `first` or from where it stands."""
    built, main, done = continued(payload), threading.get_ident(), threading.Event()
    clock, step, usual = built.clock, built.step, sys.getswitchinterval()
    for _ in range(first - 1 - clock.finished):
        clock.warm(step)
    samples: list[tuple[int, Stack, float]] = []

    def read() -> Stack | None:
        clock.wait()
        return _stack(sys._getframe(1)) if len(marks) < MAX_MARKED_STACKS else None

    def sample() -> None:
        last = time.perf_counter()
        while not done.wait(INTERVAL_S):
            count, frame, now = len(marks), sys._current_frames()[main], time.perf_counter()
            samples.append((count, _stack(frame), now - last))  # A call may have held the GIL.
            last = now

    sys.setswitchinterval(INTERVAL_S / 10)
    with phases.recording(read) as marks:
        (sampler := threading.Thread(target=sample, daemon=True)).start()
        for _ in range(count):
            earlier = len(samples)
            step()
            if not getattr(step, "was_ordinary", True):  # Its time counts apart from the steps.
                del samples[earlier:]
        done.set()
        sampler.join()
    sys.setswitchinterval(usual)
    opened = open_phases(marks)
    outside = [
        (stack, seconds)
        for count, stack, seconds in samples
        if opened[count] == phases.OTHER and all(file != __file__ for file, _ in stack)
    ]
    # An evaluation's marks may lie outside the loop, and a backward pass never does.
    inside = {"backward"} if "backward" in opened else set(opened) - {phases.OTHER}
    outside = [sample for each in lockstep.gather(outside) for sample in each]
    return blame(outside, [stack for name, stack in marks if stack and name in inside])
