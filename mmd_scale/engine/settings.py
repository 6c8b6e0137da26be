"""What the user asked for, checked once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mmd_scale.errors import nearest, one_of, whole_number
from mmd_scale.kernels import kernel_named


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments that ``fit`` and ``sample`` share."""

    model: Any = "normal"
    fixed: Any = None
    covariates: Any = None
    kernel: str = "gaussian"
    bandwidth: Any = "robust"
    estimate_contamination: bool = False
    nan_policy: str = "raise"
    summary: bool | None = None
    seed: int = 0
    weights: Any = None
    counts: Any = None
    clusters: Any = None
    serial: bool | None = None
    formula: Any = None
    offset: Any = None
    trials: Any = None
    #: The design of a history's last entry, whose coefficients must keep their meaning.
    _earlier_design: Any = None

    def __post_init__(self) -> None:
        kernel_named(self.kernel)
        one_of("summary", self.summary, (None, True, False))
        one_of("estimate_contamination", self.estimate_contamination, (True, False))
        one_of("serial", self.serial, (None, True, False))
        whole_number("seed", self.seed, 0)

    @property
    def regression(self) -> bool:
        return self.covariates is not None or self.formula is not None


def settings_from_options(caller: str, options: dict[str, Any], *kinds: Any) -> list[Any]:
    """Settings of some kinds, from keyword arguments that must each belong to one."""
    known = [name for kind in kinds for name in kind.__dataclass_fields__ if name[0] != "_"]
    for name in options.keys() - set(known):
        raise TypeError(f"{caller}() has no argument {name!r}{nearest(name, known)}")
    return [settings_from(kind, options) for kind in kinds]


def settings_from(kind: Any, arguments: dict[str, Any]) -> Any:
    """Settings of some kind, from those of a call's arguments that are its fields."""
    return kind(**{k: v for k, v in arguments.items() if k in kind.__dataclass_fields__})
