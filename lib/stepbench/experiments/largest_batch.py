"""The search for the largest batch that fits in memory."""

from collections.abc import Callable


def largest_batch(status_at: Callable[[int], str], start: int, most: int) -> str:
    """Double the batch until memory runs out, then narrow the gap to a sixteenth.

    `status_at` gives a batch's status. The search begins at `start`, ends at `most`, and returns
    what it found as a sentence.
    """
    fits, fails, batch = 0, 0, start
    while (status := status_at(batch)) in ("ok", "oom"):
        fits, fails = (batch, fails) if status == "ok" else (fits, batch)
        if fits >= most:
            return f"Batch {fits:,} fits, and no larger one was tried."
        if fails and fails - fits <= max(1, fits // 16):
            return (
                f"Batch {fits:,} fits, and {fails:,} does not."
                if fits
                else "Not even batch 1 fits."
            )
        batch = (fits + fails) // 2 if fails else min(most, 2 * batch)
    stopped = f"The search stopped at {batch:,} ({status})."
    return f"Batch {fits:,} fits. {stopped}" if fits else stopped
