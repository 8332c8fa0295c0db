"""A GPU's own values for the named rates, and the file that keeps them.

A family's rates are a `NamedTuple` of positive floats whose defaults were fitted on an H100. Its cost model reads
them as `gpu.rates[ItsRates]`, and `convolt refit` then finds and fits them. A rate must only enter
arithmetic and comparisons: it loses its derivative in `math` and `int`.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from ...caches import slug, write_whole
from ...errors import DeviceError
from ...settings import cache_folder

Record = TypeVar("Record")


class Rates:
    """`values` overrides defaults, by names such as "HopperRates.clock"."""

    def __init__(self, values: Mapping[str, float]) -> None:
        self.values = dict(sorted(values.items()))
        self._text = f"{type(self).__name__}({self.values})"
        self._records: dict[type, Any] = {}

    def value(self, name: str, default: float) -> float:
        return self.values.get(name, default)

    def __getitem__(self, kind: type[Record]) -> Record:
        if kind not in self._records:
            defaults = kind._field_defaults.items()  # type: ignore[attr-defined]
            self._records[kind] = kind(*(self.value(f"{kind.__name__}.{name}", usual) for name, usual in defaults))
        return self._records[kind]

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rates) and self._text == other._text


DEFAULT_RATES = Rates({})


def rates_file(name: str, multiprocessors: int) -> Path:
    """One for each model of GPU, or slice of one."""
    return cache_folder() / "rates" / f"{slug(name)}-{multiprocessors}.json"


def read_rates(path: Path) -> Rates:
    try:
        values = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return DEFAULT_RATES
    except ValueError:
        values = None
    if not isinstance(values, dict) or not all(type(v) in (int, float) and 0 < v < math.inf for v in values.values()):
        raise DeviceError(f"{path} must be a JSON object of positive numbers; correct it or delete it")
    return Rates(values)


def write_rates(path: Path, rates: Rates) -> None:
    write_whole(path, (json.dumps(rates.values, indent=1) + "\n").encode())
