"""Options that several subcommands take."""

import argparse
import re

import torch

from .._bench.families import FLAGS, RECIPES
from .._jit.spec import Card
from .._plan.family import OLDEST_CAPABILITY
from .._torch.sample import ROLES, Variant, option_name

DTYPES = {str(dtype).removeprefix("torch."): dtype for recipe in RECIPES.values() for dtype in recipe.dtypes}
SHAPES = "; ".join(f"{name} {recipe.size_names}" for name, recipe in RECIPES.items())


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    return tuple(positive(size.strip()) for size in text.replace("x", ",").split(","))


def add_variant(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the form of the call").add_argument
    for name, flag in FLAGS.items():
        takers = ", ".join(recipe.name for recipe in RECIPES.values() if name in recipe.flags)
        add(option_name(name), action="store_true", help=f"{flag.meaning} ({takers})")
    add(
        "--column-major",
        nargs="*",
        choices=ROLES,
        help="store these by columns, or all if none is named; a is the first operand, and b the others",
    )
    add("--unaligned", nargs="*", choices=ROLES, help="likewise, make these slices that start one element in")
    add("--conjugated", nargs="*", choices=ROLES, help="likewise, make these lazily conjugated views")


def variant(arguments: argparse.Namespace) -> Variant:
    layouts = (
        ROLES if roles == [] else tuple(roles or ())
        for roles in (arguments.column_major, arguments.unaligned, arguments.conjugated)
    )
    return Variant(tuple(name for name in FLAGS if getattr(arguments, name)), *layouts)


def card(text: str) -> Card:
    match = re.fullmatch(r"(?:sm_?)?(\d{2,3})a?", text)
    if not match or int(match[1]) < OLDEST_CAPABILITY:
        raise argparse.ArgumentTypeError(
            f"expected sm_{OLDEST_CAPABILITY} or newer, like sm_90, got {text!r}"
        )
    return Card.typical(int(match[1]))


def present_card() -> Card | None:
    return Card.of_device(torch.cuda.current_device()) if torch.cuda.is_available() else None
