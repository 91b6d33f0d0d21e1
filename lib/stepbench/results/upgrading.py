"""Reading a record of an older format as one of today's. Its file is never changed."""

import re
from typing import Any

# Format 1 said "same" as long as anything agreed, even if its check had compared no update.
NO_UPDATE_COMPARED = r"unchecked: (parameter updates|gradients) from step 1,|the sizes of"


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """Return a comparison or a series with the fields of format 2. `format` stays as stored."""
    if record["format"] > 1 or not record.get("rounds"):
        return record
    sides = dict(record["sides"])
    for name, side in list(sides.items())[1:]:
        if side["check"]["same"] and re.search(NO_UPDATE_COMPARED, side["check"]["words"]):
            sides[name] = side | {"check": side["check"] | {"same": None}}
    # It timed a typical early step, and took all steps to be like that one.
    record = record | {"even": True, "covers": None, "reach_chosen": False, "periods": {}}
    return record | {"sides": sides, "notes": record.get("notes") or [], "stalling": [], "nan": []}
