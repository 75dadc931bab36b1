"""Which precompiled form of its opening a pass compiles on, and whether it waits for that to be made."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from buildkit.base import digests
from buildkit.compile import depfile, inputs
from buildkit.compile.methods.api import Declined, Task
from buildkit.compile.methods.clang import instantiated, lost_symbols
from buildkit.compile.methods.clang.instantiated import making
from buildkit.compile.methods.clang.instantiated.later_classes import Conversion
from buildkit.compile.methods.precompiled import headers
from buildkit.compile.methods.precompiled.headers import Header
from buildkit.compile.methods.precompiled.opening import Opening
from buildkit.compile.paths import is_inside
from buildkit.compile.processes import Reader
from buildkit.compile.toolchain import Job, listing_to

RELATIVE_MAP = re.compile(r"-fmacro-prefix-map=[^/]")
# In bytes of headers: more than the standard library, less than torch.
LARGE_OPENING = 8 << 20
# With more than this after the opening, checking the source costs more than instantiating ahead saves.
MOST_AFTER_OPENING = 3 << 20
# A large opening takes about as long to precompile as this many compiles lose without it.
COMPILES_WITHOUT = 2

# Parses the source on a header, with a text added to its end and these options. Returns the messages.
Parse = Callable[[Header, bytes, list[str], Reader], bytes]


class _Sizes(NamedTuple):
    is_large: bool = False  # The opening.
    is_worth_checking: bool = False


class _LastCheck(NamedTuple):
    paths: Sequence[str] = ()  # What it read after the opening,
    absent: Sequence[str] = ()  # and would have read.
    outline: str = ""
    conversions: Sequence[Conversion] = ()
    obstacle: str = ""


class HeaderChoice:
    def __init__(
        self,
        task: Task,
        start: Opening,
        options: Job,
        language: Job,
        parse: Parse,
        preprocess: Callable[[], bytes],
    ) -> None:
        """`options` are the pass's, without those that name its source."""
        self._task, self._start, self._parse, self._preprocess = task, start, parse, preprocess
        self._options, self._language = options, language
        self._source = task.command.absolute(task.command.source)
        self.identity = digests.of_values(task.toolchain.digest(), options, start.text.hex())
        self._verdict_key = digests.of_values("verdict", self.identity, self._source)
        self._day = time.time() // 86400
        self.notes: list[str] = []
        self._is_faulty = False
        self.is_postponed = False
        self._found: dict[bool, Header | None] = {}
        # Before Python 3.12, a cached_property would make the passes wait for each other.
        self._sizes = functools.cache(self._weigh)
        self._obstacle_to_instantiating = functools.cache(self._judge)

    def header(self) -> Header | None:
        obstacle = self._obstacle_to_instantiating()
        header, name = self._get(is_instantiated=obstacle == ""), os.path.basename(self._source)
        if header and (flaw := header.obstacle or self._misfit(header)):
            self.notes.append(f"the libraries that {name} includes are not precompiled: {flaw}")
            return None
        if obstacle:
            self.notes.append(f"{name} instantiates the libraries' templates in every compile: {obstacle}")
        return header

    def is_instantiated(self) -> bool:
        return self._obstacle_to_instantiating() == "" and not self.is_postponed

    def require_checked(self) -> None:
        """After a compile that worked. If the check met an error, it has not seen the whole source."""
        if self._is_faulty:
            self._refuse(self._verdict_key, reason := "the source compiles, but not when it is checked")
            raise Declined(reason)

    def _weigh(self) -> _Sizes:
        task, command, folders = self._task, self._task.command, self._task.toolchain.folders

        def read() -> _Sizes:
            opening = sum(map(len, inputs.included(self._start.text, command.cwd, folders)))
            if opening < LARGE_OPENING and not task.is_sample:
                return _Sizes()
            text, most = self._start.contents[command.source], opening + MOST_AFTER_OPENING
            return _Sizes(True, inputs.weigh(text, os.path.dirname(self._source), folders, most) < most)

        # Instantiating ahead can change the order of functions, which `exact` must not.
        if task.settings.accelerate != "kernels":
            return _Sizes()
        return _Sizes(*task.cache.remember(digests.of_values("sizes", self._verdict_key, self._day), read))

    def _judge(self) -> str | None:
        """The obstacle to instantiating ahead, which may be empty. None if there is nothing to gain."""
        if not self._sizes().is_worth_checking:
            return None
        if obstacle := self._refusal():
            return obstacle
        header = self._get(is_instantiated=True)
        if self.is_postponed:
            return ""
        if header and "requested here" not in header.stderr:
            return header.obstacle or self._misfit(header) or self._check(header)
        obstacle = "they draw a message when they come first"
        # An opening that does not compile at all is about to be mended.
        if self._get(is_instantiated=False) or self.is_postponed:
            self._refuse(self.identity, obstacle)
        return obstacle

    def _refuse(self, key: str, obstacle: str) -> None:
        self._task.cache.set_fact(digests.of_values("refused", key, self._day), obstacle)

    def _refusal(self) -> str:
        """For causes that no outline shows. One stands for the day, as finding it out takes long."""
        keys = (digests.of_values("refused", key, self._day) for key in (self.identity, self._verdict_key))
        return next(filter(None, map(self._task.cache.fact, keys)), "")

    def _check(self, header: Header) -> str:
        task, listing = self._task, self._task.new_temporary(".d")
        last = _LastCheck(*task.cache.fact(self._verdict_key) or ())
        with contextlib.suppress(OSError):
            is_same = last.paths and last.outline == instantiated.outline_of(task, header, list(last.paths))
            if is_same and not any(map(os.path.exists, last.absent)):
                return last.obstacle
        verdict = instantiated.judge(
            header,
            lambda ending, options, read: self._parse(header, ending, [*options, *listing_to(listing)], read),
            self._preprocess,
            [(source, target) for source, target in last.conversions],
            is_hip=task.toolchain.language == "hip",
        )
        self._is_faulty = verdict.is_faulty
        if not os.path.exists(listing):
            if verdict.obstacle:
                self._refuse(self._verdict_key, verdict.obstacle)
        elif not (verdict.is_faulty or task.is_sample):
            self._remember(header, depfile.read(listing), verdict)
        return verdict.obstacle

    def _remember(self, header: Header, listed: list[str], verdict: instantiated.Verdict) -> None:
        task = self._task
        read = set(map(task.command.absolute, listed)).difference(header.digests)
        read = {path for path in read if not is_inside(path, task.processes.temporary)}
        found = inputs.scan(task.command, [*read, *header.listed], task.toolchain.folders)
        paths = sorted(found.reads.keys() - header.reads.keys())
        absent = sorted(found.absent.difference(header.absent))
        outline = instantiated.outline_of(task, header, paths)
        inputs.check_unchanged(found, task.toolchain.reads, task.started_ns)
        check = _LastCheck(paths, absent, outline, verdict.conversions, verdict.obstacle)
        task.cache.set_fact(self._verdict_key, check)

    def _get(self, *, is_instantiated: bool) -> Header | None:
        if is_instantiated not in self._found:
            task, text, recipe = self._task, self._start.text, self._recipe(is_instantiated=is_instantiated)
            found = headers.get(task, text, recipe, make=False)
            self.is_postponed = not found and self._can_wait(recipe)
            if not (found or self.is_postponed):
                found = headers.get(task, text, recipe)
            self._found[is_instantiated] = found
        return self._found[is_instantiated]

    def _can_wait(self, recipe: headers.Recipe) -> bool:
        """Until the build has ended. Counts the compiles that went without."""
        task = self._task
        if task.is_sample or task.is_ahead or not self._sizes().is_large:
            return False
        key = digests.of_values("went without", self.identity, recipe.precompile, self._day)
        with task.processes.alone(key):
            count = int(task.cache.fact(key) or 0)
            task.cache.set_fact(key, count + 1)
        return count < COMPILES_WITHOUT

    def _recipe(self, *, is_instantiated: bool) -> headers.Recipe:
        task, base, language = self._task, self._options, self._language
        # Without timestamps, a header that was touched is still known to be included already.
        precompile = making.PRECOMPILE if is_instantiated else ["-emit-pch", "-fno-pch-timestamp"]

        def loss(path: str, preprocessed: bytes, texts: list[bytes]) -> str:
            obstacle = (
                making.finish(task, base, language, path, preprocessed, texts) if is_instantiated else ""
            )
            return obstacle or lost_symbols.on_device(task, base, language, path, preprocessed, precompile)

        return headers.Recipe(
            lambda listing: [*base, "-E", "-w", *listing_to(listing), *language],
            [*base, *precompile, *language],
            loss,
            making.SUFFIXES if is_instantiated else (),
        )

    def _misfit(self, header: Header) -> str:
        work_dir = self._task.command.work_dir
        own = [os.path.realpath(path) for path in header.listed if is_inside(path, work_dir)]
        if not set(map(os.path.realpath, self._start.contents)).isdisjoint(own):
            return "they include a header of the project that includes them"
        if own and any(map(RELATIVE_MAP.match, self._options)):
            return "a prefix map names a relative path"
        return ""
