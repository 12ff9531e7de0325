"""Lark expressions for the JSON numbers in a range. Bounds are compared digit by digit, so none is ever rounded."""

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import TypeAlias

Number: TypeAlias = int | Decimal

_WHOLE = "(?:0|[1-9][0-9]*)"
_FRACTION = r"(?:\.[0-9]+)?"
_EXPONENT = "[eE][+-]?[0-2]?[0-9]{1,2}"  # within the range of a float
_NEAREST_TO_ZERO = Decimal("1e-40")


@dataclass(frozen=True)
class Range:
    """The numbers from `least` to `most`, both included. None is no bound."""

    least: Decimal | None
    most: Decimal | None
    step: Decimal | None  # every number is a multiple of it

    @property
    def is_empty(self) -> bool:
        """Whether no number lies in it."""
        return self.least is not None and self.most is not None and self.least > self.most

    @property
    def has_decimal_step(self) -> bool:
        """Whether the step is a power of ten, which only limits the digits that are written."""
        return self.step is not None and f"{self.step:f}".replace(".", "").strip("0") == "1"


def _exact(number: Fraction) -> Decimal:
    """A fraction that has a finite decimal form. Arithmetic on decimals would round it to 28 digits."""
    places = 0
    while number.denominator != 1:
        number *= 10
        places += 1
    return Decimal(f"{number}e-{places}")


def _above(bound: Number, step: Fraction | None, *, is_exclusive: bool) -> Fraction:
    """The least number that a lower bound allows."""
    if step is not None:
        multiples = Fraction(bound) / step
        return step * (math.floor(multiples) + 1 if is_exclusive else math.ceil(multiples))
    if not is_exclusive:
        return Fraction(bound)
    if bound == 0:
        return Fraction(_NEAREST_TO_ZERO)
    # Callers read the reply as floats, and anything nearer would be rounded onto the bound.
    neighbour = math.nextafter(float(Decimal(bound)), math.inf)
    return Fraction(repr(neighbour)) if math.isfinite(neighbour) else Fraction(bound) + 1


def range_of(lower: list[tuple[Number, bool]], upper: list[tuple[Number, bool]], multiples_of: list[Number]) -> Range:
    """The range within all these bounds, each of which says whether it is exclusive. Integers are multiples of 1."""
    step = None
    if multiples_of:
        fractions = [Fraction(number) for number in multiples_of]
        numerator = math.lcm(*(fraction.numerator for fraction in fractions))
        step = Fraction(numerator, math.gcd(*(fraction.denominator for fraction in fractions)))
    least = [_above(bound, step, is_exclusive=is_exclusive) for bound, is_exclusive in lower]
    most = [-_above(_exact(-Fraction(bound)), step, is_exclusive=is_exclusive) for bound, is_exclusive in upper]
    return Range(
        least=_exact(max(least)) if least else None,
        most=_exact(min(most)) if most else None,
        step=None if step is None else _exact(step),
    )


def _digits(bound: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{bound.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")


def _differing(whole: str, fraction: str, *, upwards: bool) -> list[str]:
    """Numbers that start as the bound does, and then have a higher digit, or a lower one."""
    options = []
    for index, digit in enumerate(map(int, whole + fraction)):
        if digit == (9 if upwards else 0):
            continue
        other = f"[{digit + 1}-9]" if upwards else f"[0-{digit - 1}]"
        if index < len(whole):
            options.append(f"{whole[:index]}{other}[0-9]{{{len(whole) - index - 1}}}{_FRACTION}")
        else:
            options.append(rf"{whole}\.{fraction[: index - len(whole)]}{other}[0-9]*")
    return options


def _at_least(bound: Decimal) -> str:
    whole, fraction = _digits(bound)
    longer = f"[0-9]{{{len(whole) + 1},}}{_FRACTION}"
    same_start = rf"{whole}\.{fraction}[0-9]*" if fraction else whole + _FRACTION
    return "/" + "|".join([longer, same_start, *_differing(whole, fraction, upwards=True)]) + "/"


def _at_most(bound: Decimal) -> str:
    whole, fraction = _digits(bound)
    options = [whole, rf"{whole}\.{fraction}0*", *_differing(whole, fraction, upwards=False)]
    options += [rf"{whole}\.{fraction[:length]}" for length in range(1, len(fraction))]
    if len(whole) > 1:
        options.append(f"[0-9]{{1,{len(whole) - 1}}}{_FRACTION}")
    return "/" + "|".join(options) + "/"


def _shape(numbers: Range, *, is_integer: bool) -> str:
    """How a number is written, without its sign."""
    whole = _WHOLE
    fraction = _FRACTION
    if numbers.step is not None and numbers.has_decimal_step:
        power = numbers.step.adjusted()
        whole = f"(?:0|[1-9][0-9]*0{{{power}}})" if power > 0 else _WHOLE
        fraction = rf"(?:\.[0-9]{{1,{-power}}})?" if power < 0 else r"(?:\.0+)?"
    return f"/{whole}/" if is_integer else f"/{whole}{fraction}/"


def _magnitudes(least: Decimal, most: Decimal | None, shape: str, *, has_step: bool) -> str:
    tests = [shape]
    if least:
        tests.append(_at_least(least))
    if most is not None:
        tests.append(_at_most(most))
    plain = " & ".join(tests)
    if most is None and least <= _NEAREST_TO_ZERO and not has_step:  # only the sign is fixed
        return f"({plain} | /[1-9][0-9]*{_FRACTION}{_EXPONENT}/)"
    return f"({plain})"


def in_range(numbers: Range, *, is_integer: bool) -> str:
    """The numbers of a range that is not empty. A step is enforced only if it is a power of ten."""
    shape = _shape(numbers, is_integer=is_integer)
    has_step = numbers.step is not None
    least = numbers.least
    most = numbers.most
    options = []
    if most is None or most >= 0:
        nearest = Decimal(0) if least is None else max(least, Decimal(0))
        options.append(_magnitudes(nearest, most, shape, has_step=has_step))
    if least is None or least < 0:
        nearest = most.copy_abs() if most is not None and most < 0 else Decimal(0)
        farthest = None if least is None else least.copy_abs()
        magnitudes = _magnitudes(nearest, farthest, shape, has_step=has_step)
        options.append(f'"-" ({magnitudes} & /.*[1-9].*/)')  # never -0
    return " | ".join(options)
