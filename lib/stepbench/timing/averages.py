"""Recognising moving averages of the parameters by their values, however they are stored."""

import numpy as np

from stepbench.timing.traces import Copy, Tracked, epsilon

MIN_LOOSE_ELEMENTS = 8  # Fewer could lie on a parameter's path by chance.


def attach(
    parameters: list[Tracked], shape: tuple[int, ...], dtype: str, values: np.ndarray, loose: bool
) -> bool:
    """Add a tensor to the copies of each parameter that it follows. False if there is none.

    An average stays, element by element, within the range that its parameter has been through.
    A `loose` tensor is in no module, and may be anything, such as a momentum that started at 0.
    """
    attached = False
    for parameter in parameters:
        start = parameter.values[0]
        if parameter.shape != shape or start.shape != values.shape:
            continue
        if loose and (values.size < MIN_LOOSE_ELEMENTS or not start.any()):
            continue
        path, rounding = np.array(parameter.values), epsilon(dtype, parameter.dtype) * abs(values)
        slack = len(path) * rounding
        inside = (path.min(0) - slack <= values) & (values <= path.max(0) + slack)
        if inside.mean() >= 0.9:
            snapshot = (abs(path - values) <= rounding).all(1).any()
            parameter.copies.append(Copy(dtype, values, not snapshot))
            attached = True
    return attached
