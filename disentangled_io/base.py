"""What every other file here needs: the error for users, the ranks' numbers, and printing."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch.distributed as dist
from tqdm import tqdm

Args = argparse.Namespace
Argv = Sequence[str] | Mapping[str, Any] | None  # a command's words, `fit`'s keywords, or None for sys.argv
T = TypeVar("T")
FORMAT = 4  # of checkpoint.pt and the files beside it


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


def fill_defaults(args: Args, **defaults: Any) -> None:
    """Set those of the flags that are still None. It is for defaults that depend on other flags."""
    for flag, value in defaults.items():
        if vars(args).get(flag) is None:
            setattr(args, flag, value)


def with_flags(args: Args, **changes: Any) -> Args:
    """A copy of `args`, with these changes."""
    return Args(**vars(args) | changes)


def flag_name(setting: str) -> str:
    """The flag that sets an attribute of `args`."""
    name = {"init_from": "init", "label_table": "labels", "own_augment": "augment"}.get(setting, setting)
    return "--" + name.replace("_", "-")


def optional(module: str) -> Any:
    """Import a module that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = (error.name or module).split(".")[0].replace("torch", "tensorboard")
        raise UserError(f"this needs the package {package}: pip install {package}") from None


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def on_main(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone, and hand its result or its UserError to every rank."""
    if world_size() == 1:
        return function()
    box: list[Any] = [None]
    if rank() == 0:
        try:
            box[0] = function()
        except UserError as error:
            box[0] = error
    dist.broadcast_object_list(box)
    if isinstance(box[0], UserError):
        raise box[0]
    return box[0]


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(text)
        sys.stdout.flush()


@dataclass
class Notes:
    """What a run or an evaluation made of its input. config.json keeps it under "read"."""

    datasets: dict[str, Any] = field(default_factory=dict)  # each one's splits, classes and pixels
    notices: list[str] = field(default_factory=list)
    quiet: bool = False  # for a reading that another one repeats

    def add(self, notice: str) -> None:
        """Say, once, what was assumed or left out."""
        if notice not in self.notices:
            self.notices.append(notice)
            if not self.quiet:
                say(notice)


def bar(items: Iterable[Any] | None, label: str, **options: Any) -> Any:
    """A progress bar, on rank 0 and only in a terminal."""
    return tqdm(items, desc=label, disable=True if rank() else None, dynamic_ncols=True, leave=False, **options)


def table(rows: Sequence[Sequence[Any]]) -> str:
    """Rows as aligned text, with floats to four places."""
    cells = [[f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def listing(names: Sequence[Any], most: int = 10) -> str:
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
