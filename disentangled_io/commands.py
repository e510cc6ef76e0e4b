"""A script as a command: its flags, and how a mistake ends in one line."""

from __future__ import annotations

import argparse
import ctypes
import difflib
import errno
import functools
import io
import math
import numbers
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from disentangled_io.base import Args, Argv, UserError

_LARGEST_FLAG = 10**18  # it fits an int64, and its square fits a float32


@contextmanager
def as_command(argv: Argv) -> Iterator[None]:
    """Inside a script's `main`, mistakes, a full disk and Ctrl-C end in one line and a non-zero status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe has no θ
    if argv is None:  # the process is ours, since no program called `main`
        keep_freed_memory()
    try:
        yield
        if argv is None and dist.is_initialized():
            dist.barrier()  # rank 0 may still be drawing
            dist.destroy_process_group()
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("RANK", "0") not in ("", "0"):
            time.sleep(3)  # a failure that all ranks share is reported once: torchrun ends us while we wait
        if message := _explain(error):
            raise SystemExit(f"error: {message}") from None
        raise


def keep_freed_memory() -> None:
    """glibc hands large tensors back to the kernel, and every step would then fault their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)  # take all memory from the heap
        mallopt(trim_threshold, -1)  # and never shrink that


def command(main: Callable[[Argv], None]) -> Callable[..., None]:
    """`as_command` as a decorator."""

    @functools.wraps(main)
    def guarded(argv: Argv = None) -> None:
        with as_command(argv):
            main(argv)

    return guarded


def _explain(error: BaseException) -> str | None:
    """What to tell the user, or None if the error is a bug, which needs its traceback."""
    notes = getattr(error, "__notes__", [])  # a trainer's `Run` adds how to go on
    kept = " ".join(notes) or "Run it again."
    code = getattr(error, "errno", None)
    if isinstance(error, KeyboardInterrupt):
        return f"interrupted. {kept}"
    if isinstance(error, torch.OutOfMemoryError):
        return " ".join(["the device is out of memory. Lower --batch-size or --image-size, or use more GPUs.", *notes])
    if isinstance(error, MemoryError) or re.search("DefaultCPUAllocator|bad_alloc", str(error)):
        return "the computer is out of memory. Lower --batch-size, --image-size, --limit or --workers."
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk is full ({error}). Free some space. {kept}"
    return str(error) if code or isinstance(error, UserError) else None


# ---- Flags -----------------------------------------------------------------------------------------------------------


class Flags(Args):
    """What `Parser.parse` returns. The checkpoints that parsing read go along in a slot, which `vars` leaves out."""

    __slots__ = ("opened",)
    opened: dict[str, Any]


def with_flags(args: Args, **changes: Any) -> Args:
    """A copy of `args`, with these changes."""
    changed = Flags(**vars(args) | changes)
    changed.opened = getattr(args, "opened", {})
    return changed


def fill_defaults(args: Args, **defaults: Any) -> None:
    """Set those of the flags that are still None. It is for defaults that depend on other flags."""
    for flag, value in defaults.items():
        if vars(args).get(flag) is None:
            setattr(args, flag, value)


def flag_name(setting: str) -> str:
    """The flag that sets an attribute of `args`."""
    name = {"init_from": "init", "label_table": "labels", "own_augment": "augment"}.get(setting, setting)
    return "--" + name.replace("_", "-")


def flag_words(setting: str, value: Any) -> str:
    """A setting as a command spells it."""
    if value is True:
        return flag_name(setting)
    values = value if isinstance(value, list) else [value]
    return " ".join([flag_name(setting), *map(str, values)])


def names_a_file(text: Any) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(r".+\.py:\w+", text))


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for an int or float in [low, high]."""
    high = min(high, _LARGEST_FLAG)
    wanted = "a whole number" if kind is int else "a number"

    def convert(text: str) -> Any:
        with suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        raise argparse.ArgumentTypeError(f"needs {wanted} from {low} to {high:.10g}, not {text!r}")

    return convert


def own_code_or(*built_in: str) -> Callable[[str], str]:
    """An argparse type for FILE.py:NAME, or one of the `built_in` names."""

    def check(text: str) -> str:
        if text in built_in or names_a_file(text):
            return text
        raise argparse.ArgumentTypeError(f"needs {' or '.join([*built_in, 'FILE.py:NAME'])}, not {text!r}")

    return check


class Once(argparse.Action):
    """For a flag that reads as if it could be given twice, and add to itself."""

    def __call__(self, parser: argparse.ArgumentParser, args: Args, value: Any, flag: str | None = None) -> None:
        if getattr(args, self.dest) is not None:
            parser.error(f"{flag} may be given only once, and here it is both {getattr(args, self.dest)} and {value}")
        setattr(args, self.dest, value)


class HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        silent = action.default is None or action.default is False or action.default == argparse.SUPPRESS
        text = action.help or ""
        return text if silent else re.sub(r" \(default: .*", "", text) + " (default: %(default)s)"  # perhaps a preset's


def given_flags(parser: argparse.ArgumentParser, words: Sequence[str] | None) -> dict[str, Any]:
    """The flags that a command gives."""
    unset = Args(**{flag.dest: None for flag in parser._actions})  # so that argparse fills in no default
    return {name: value for name, value in vars(parser.parse_args(words, unset)).items() if value is not None}


def as_words(keywords: Mapping[str, Any], parser: argparse.ArgumentParser) -> list[str]:
    """The keywords of `fit` become flags, so that they get the same checks."""
    actions, words = parser._option_string_actions, []
    for keyword, value in keywords.items():
        name = keyword.replace("_", "-")
        flag = f"--{name}"
        if flag not in actions or name == "help":
            guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(flag, actions, 1))
            raise UserError(f"{parser.prog} has no flag {flag}, so it takes no keyword {keyword}.{guess}")
        if actions[flag].nargs in (0, "*") and isinstance(value, int | np.bool_):  # a flag that may be given bare
            opposite = [f"--no-{name}"] if f"--no-{name}" in actions else []
            words += [flag] if value else opposite
        elif isinstance(value, list | tuple) and actions[flag].nargs:
            words += [flag, *(_as_word(keyword, each) for each in value)]
        elif value is not None:
            words.append(f"{flag}={_as_word(keyword, value)}")
    return words


def _as_word(keyword: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str | numbers.Number):
        raise UserError(f"{keyword} takes text or a number, and not a {type(value).__name__}.")
    return str(value)


def launched_ranks() -> int:
    """How many processes torchrun has started. Its variables may also be left over from a job script."""
    if dist.is_initialized():
        return dist.get_world_size()
    ranks = os.environ.get("WORLD_SIZE") or "1"
    if ranks == "1":
        return 1
    numbers = [ranks, os.environ.get("RANK", ""), os.environ.get("MASTER_PORT", "")]
    if not (all(map(str.isdecimal, numbers)) and os.environ.get("MASTER_ADDR")):
        raise UserError(f"WORLD_SIZE is {ranks}, but torchrun did not start this process. Use torchrun, or unset it.")
    return int(ranks)


def choose_device(name: str, ranks: int) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if ranks > 1 and name not in ("cpu", "cuda"):
        raise UserError("under torchrun each rank takes its own GPU: use --device cuda, and CUDA_VISIBLE_DEVICES.")
    if not re.fullmatch(r"cuda(:\d+)?", name):
        try:
            torch.zeros(1, device=name).cpu()
        except Exception as error:  # each backend raises its own kind
            cause = str(error).split("\n")[0][:200]
            raise UserError(f"PyTorch cannot use --device {name} here ({cause}). Try cpu, cuda or mps.") from None
        return torch.device("cpu" if name.startswith("cpu") else name)

    index = int(name.removeprefix("cuda").lstrip(":") or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"there is no device cuda:{index}: PyTorch sees {torch.cuda.device_count()} GPU(s). "
            "Use --device cpu, or no more ranks than GPUs."
        )
    torch.cuda.set_device(index)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", index)


def choose_precision(wanted: str, device: str, bf16_on_cpu: bool) -> str:
    if wanted != "auto":
        return wanted
    if device.startswith("cuda"):
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    cpu: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch cannot say
    native = cpu.get("avx512_bf16") or cpu.get("amx_bf16")
    return "bf16" if device == "cpu" and native and bf16_on_cpu else "fp32"


def why_no_gpu() -> str:
    if torch.version.cuda is None:
        return "This torch was built without CUDA. Install one with it, or pass --device cpu or mps."
    return (
        f"This torch needs a GPU and a driver for CUDA {torch.version.cuda}, and found none. If nvidia-smi shows an "
        "older CUDA version, install a torch that was built for that one. To train here, pass --device cpu."
    )
