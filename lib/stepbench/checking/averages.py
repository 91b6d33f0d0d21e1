"""Recognising moving averages of the parameters by their values, however they are stored."""

from collections import defaultdict

import numpy as np

from stepbench.checking.traces import Copy, Tracked, epsilon

MIN_ELEMENTS = 8  # Fewer could lie on a parameter's path by chance.
MATCHED_ELEMENTS = 64  # elements that are looked at to find a tensor's parameter


class Paths:
    """The range of values that each element of each parameter went through.

    A moving average of a parameter stays within that range.
    """

    def __init__(self, parameters: list[Tracked]) -> None:
        self.by_shape: dict[tuple[int, ...], list[Tracked]] = defaultdict(list)
        for parameter in parameters:
            self.by_shape[parameter.shape].append(parameter)
        self.ranges = {}
        for shape, group in self.by_shape.items():
            paths = np.array([[values[:MATCHED_ELEMENTS] for values in p.values] for p in group])
            self.ranges[shape] = paths.min(1), paths.max(1)

    def attach(self, shape: tuple[int, ...], dtype: str, values: np.ndarray, alone: bool) -> bool:
        """Record a tensor as a copy of each parameter that it follows; return whether any does.

        A tensor that was found `alone`, outside any module or list of copies, could be a momentum
        buffer. It is therefore not matched with a very small parameter, or with one that began at
        0.
        """
        group = self.by_shape.get(shape)
        if not group or group[0].values[0].shape != values.shape:
            return False
        rounding = epsilon(dtype, *(p.dtype for p in group)) * abs(values)
        (low, high), slack = self.ranges[shape], len(group[0].values) * rounding[:MATCHED_ELEMENTS]
        matched = values[:MATCHED_ELEMENTS]
        inside = (low - slack <= matched) & (matched <= high + slack)
        followed = [p for p, share in zip(group, inside.mean(1), strict=True) if share >= 0.9]
        if alone:
            followed = [p for p in followed if values.size >= MIN_ELEMENTS and p.values[0].any()]
        for parameter in followed:
            snapshot = (abs(np.array(parameter.values) - values) <= rounding).all(1).any()
            parameter.copies.append(Copy(dtype, values, not snapshot))
        return bool(followed)
