"""What a compiler will do with a command: its jobs, the files that they use and the folders they search."""

import itertools
import os
import re
import shutil
from dataclasses import dataclass, field

from buildkit.base import digests, stats
from buildkit.shim.cache import Cache
from buildkit.shim.command import Command, normal_folder
from buildkit.shim.processes import Processes

Job = list[str]

WORD = re.compile(r'(?:"(?:[^"\\]|\\.)*"|[^\s"])+')
QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
ESCAPE = re.compile(r"\\(.)")
SEARCH_OPTION = re.compile(r"-(I|iquote|idirafter|[a-z+-]*isystem(?:-after)?)(.*)", re.DOTALL)
# Their values name outputs, or files that the depfile lists.
NOT_TOOLS = {"-o", "-MD", "-MF", "-MT", "-dependency-file", "-main-file-name", "-dumpbase", "-include"}
NOT_TOOLS |= {"-imacros", "--orig_src_file_name", "--orig_src_path_name", "-split-dwarf-file"}
NOT_TOOLS |= {"-split-dwarf-output", "-coverage-notes-file", "-coverage-data-file", "-opt-record-file"}
# The C library and its like do not shape code, and would keep machines from sharing a cache.
SYSTEM_LIBRARY = re.compile(
    r"/(usr/)?lib(64)?/([\w-]+-linux-gnu/)?(?!lib(LLVM|clang|lld|bfd|isl|mpfr|mpc))[^/]+"
)
# The options of one of clang's passes that say what it writes, each with the number of its values.
PASS_OUTPUTS = dict.fromkeys(["-emit-obj", "-emit-llvm-bc", "-emit-llvm-uselists", "-sys-header-deps"], 0)
PASS_OUTPUTS |= dict.fromkeys(["-o", "-fcuda-include-gpubinary", "-dependency-file", "-MT"], 1)


@dataclass
class Compiler:
    family: str  # clang, gcc, nvcc or unknown
    extra: list[str] = field(default_factory=list)  # Flags that keep the work dir out of the code.
    jobs: list[Job] = field(default_factory=list)
    passes: list[Job] = field(default_factory=list)  # Those of clang's jobs that read the source.
    language: str = ""  # As clang's `-x` names it. For GCC, "c++" or nothing.
    remarks: str = ""  # What the driver itself said, such as a warning about a flag.
    folders: list[str] = field(default_factory=list)
    # Those of -iquote and of -I, as they are spelled and in the order in which they are searched.
    quote_folders: list[str] = field(default_factory=list)
    user_folders: list[str] = field(default_factory=list)
    reads: dict[str, str] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)

    def digest(self) -> str:
        return digests.of_values(sorted(self.reads.values()))


def inspect(command: Command, processes: Processes, cache: Cache) -> Compiler:
    key = digests.of_values("family", command.compiler, repr(stats.signature(command.compiler)))
    toolchain = Compiler(cache.remember(key, lambda: _family(command.compiler, processes)))
    programs = [command.compiler, *filter(None, map(shutil.which, command.via[:1]))]
    others = list(command.response_files)
    if toolchain.family == "nvcc":
        _list_nvcc(toolchain, command, processes, programs, others)
    elif toolchain.family != "unknown":
        _list_driver(toolchain, command, processes, programs, others)
    programs += [job[0] for job in toolchain.jobs]
    programs += [path for job in toolchain.jobs if "linker-wrapper" in job[0] for path in _wrapped(job[0])]
    programs = sorted({command.absolute(path) for path in map(shutil.which, programs) if path})
    others += _named_files(toolchain.jobs, command, processes.temporary)
    others += _libraries(programs, processes, cache)
    toolchain.reads = {path: cache.digest(path) for path in map(command.absolute, programs + others)}
    folders = (normal_folder(os.path.join(command.cwd, folder)) for folder in toolchain.folders)
    toolchain.folders = list(dict.fromkeys(folders))
    return toolchain


def _family(compiler: str, processes: Processes) -> str:
    if "Cuda compilation tools" in processes.ask([compiler, "--version"])[1]:
        return "nvcc"
    listing = processes.ask([compiler, "-###", "-E", "-x", "c", os.devnull])[1]
    return "clang" if '"-cc1"' in listing else "gcc" if "COLLECT_GCC=" in listing else "unknown"


def _list_driver(
    toolchain: Compiler, command: Command, processes: Processes, programs: list[str], others: list[str]
) -> None:
    work_dirs = dict.fromkeys([command.work_dir, os.path.realpath(command.work_dir)])
    neutral = [f"-ffile-prefix-map={folder}=." for folder in work_dirs if "=" not in folder]
    offloads = command.source.endswith((".hip", ".cu")) or not {"hip", "cuda"}.isdisjoint(command.flags)
    if offloads and toolchain.family == "clang" and not any("cuid=" in flag for flag in command.flags):
        neutral.append(f"-cuid={digests.of_values(command.output)[:16]}")
    for extra in (neutral, []):  # An old compiler lacks these flags.
        code, listing = processes.ask([*command.argv(extra, command.depfile), "-###"])
        if code == 0 and "error: " not in listing:
            toolchain.extra = extra
            break
    else:
        return
    toolchain.jobs = _jobs(listing)
    toolchain.remarks = "".join(re.findall(r"^\S+: \S*(?:warning|note): .*\n", listing, re.MULTILINE))
    programs += re.findall(r"^COLLECT_GCC=(.*)", listing, re.MULTILINE)
    others += re.findall(r"^(?:Configuration file:|Reading specs from) (.*)", listing, re.MULTILINE)
    if not toolchain.jobs:
        return
    _list_own_folders(toolchain)
    if toolchain.family == "gcc":
        is_cxx = os.path.basename(toolchain.jobs[0][0]) == "cc1plus" and "c++-header" not in command.flags
        toolchain.language = "c++" if is_cxx else ""
        language = [] if "-x" in command.flags else ["-x", "c" if command.source.endswith(".c") else "c++"]
        toolchain.folders = _gcc_folders([command.compiler, *command.flags, *language], processes)
        return
    toolchain.passes = [job for job in toolchain.jobs if job[1:2] == ["-cc1"] and command.source == job[-1]]
    toolchain.language = toolchain.passes[0][-2] if toolchain.passes else ""
    toolchain.folders = [folder for job in toolchain.jobs for _, folder in _search_options(job)]
    for target, folder in re.findall(r"^Target: (.*)\n.*\nInstalledDir: (.*)", listing, re.MULTILINE):
        names = ("clang", "clang++", target, f"{target}-clang", f"{target}-clang++")
        configs = (command.absolute(f"{folder}/{name}.cfg") for name in names)
        toolchain.absent = [path for path in configs if not os.path.exists(path)]


def _search_options(job: Job) -> list[tuple[str, str]]:
    found = ((SEARCH_OPTION.fullmatch(word), following) for word, following in itertools.pairwise(job))
    return [(match[1], match[2] or following) for match, following in found if match]


def _list_own_folders(toolchain: Compiler) -> None:
    options = _search_options(toolchain.jobs[0])
    # A folder that is also given as a system folder is searched as one.
    system = {os.path.realpath(folder) for option, folder in options if "isystem" in option}
    own = [(option, folder) for option, folder in options if os.path.realpath(folder) not in system]
    toolchain.quote_folders = [folder for option, folder in own if option == "iquote"]
    toolchain.user_folders = [folder for option, folder in own if option == "I"]


def _wrapped(wrapper: str) -> list[str]:
    """The programs that clang-linker-wrapper starts, which no job names."""
    search_path = os.pathsep.join([os.path.dirname(os.path.realpath(wrapper)), os.environ.get("PATH", "")])
    found = (shutil.which(name, path=search_path) for name in ("clang", "ld.lld", "clang-offload-bundler"))
    return [path for path in found if path]


def _list_nvcc(
    toolchain: Compiler, command: Command, processes: Processes, programs: list[str], others: list[str]
) -> None:
    if re.fullmatch(r"[\w/.+-]+", command.work_dir):  # nvcc hands this to a shell, unquoted.
        toolchain.extra = [f"-Xcompiler=-ffile-prefix-map={command.work_dir}=."]
    argv = without_threads(command.argv(toolchain.extra, command.depfile))
    code, listing = processes.ask([*argv, "--dryrun"])
    variables: dict[str, str] = {}
    for line in re.findall(r"^#\$ (.*)", listing if code == 0 else "", re.MULTILINE):
        if assignment := re.fullmatch(r"(\w+)=(.*)", line):
            variables[assignment[1]] = assignment[2]
        elif not line.startswith(("-- ", "rm ")):
            program, *words = _words(line)
            program = re.sub(r"\$(\w+)", lambda name: variables.get(name[1], ""), program)
            toolchain.jobs.append([shutil.which(program, path=variables.get("PATH")) or program, *words])
    if "_HERE_" in variables:
        programs.append(f"{variables['_HERE_']}/nvcc")
        others += filter(os.path.isfile, [f"{variables['_HERE_']}/nvcc.profile"])
    bitcode = variables.get("NVVMIR_LIBRARY_DIR", "")
    if os.path.isdir(bitcode):
        others += [entry.path for entry in os.scandir(bitcode) if entry.is_file()]
    if host := next((job for job in toolchain.jobs if "-E" in job), None):
        toolchain.folders = _gcc_folders([word for word in host if word != command.source], processes)
        listing = processes.ask([host[0], "-###", "-c", "-x", "c++", os.devnull])[1]
        programs += [job[0] for job in _jobs(listing)]


def without_threads(words: list[str]) -> list[str]:
    """Drops nvcc's --threads, which changes no step, and under CUDA 12 makes --dryrun fail."""
    kept = without(words, {"-t": 1, "--threads": 1})
    return [word for word in kept if not re.fullmatch(r"-t\d+|(-t|--threads)=.*", word)]


def _words(line: str) -> list[str]:
    return [QUOTED.sub(lambda quoted: ESCAPE.sub(r"\1", quoted[1]), word) for word in WORD.findall(line)]


def _jobs(listing: str) -> list[Job]:
    indented = (line for line in listing.split("\n") if line.startswith(" "))
    return [_words(line) for line in indented if line.strip() not in ("", "(in-process)")]


def _gcc_folders(argv: list[str], processes: Processes) -> list[str]:
    """The folders that GCC searches. It asks the preprocessor, since its own folders are in no job."""
    argv = without(argv, {"-include": 1, "-imacros": 1, "-o": 1})
    output = os.path.join(processes.temporary, "empty.i")
    answer = processes.ask([*argv, "-E", "-v", os.devnull, "-o", output])[1]
    searched = answer.partition("search starts here:")[2].partition("End of search list")[0]
    missing = re.findall(r'^ignoring nonexistent directory "(.*)"', answer, re.MULTILINE)
    return [*re.findall(r"^ (.*)", searched, re.MULTILINE), *missing]


def value(job: Job, option: str) -> str:
    return job[job.index(option) + 1]


def listing_to(path: str) -> list[str]:
    """The options that have a clang pass list all that it reads. From clang 21 on, only the host's is given them."""
    return ["-dependency-file", path, "-MT", "pass", "-sys-header-deps"]


def without(job: Job, options: dict[str, int]) -> Job:
    """The job without these options, each of which is given with the number of its values."""
    kept, skip = [], 0
    for word in job:
        if skip:
            skip -= 1
        elif word in options:
            skip = options[word]
        else:
            kept.append(word)
    return kept


def _named_files(jobs: list[Job], command: Command, temporary: str) -> list[str]:
    """Device bitcode, plugins, profiles and the project's own precompiled headers."""
    named = set()
    for job in jobs:
        for before, word in itertools.pairwise(job):
            if before == "-include":
                named.add(word + ".gch")
            elif before not in NOT_TOOLS and not word.startswith(("-D", "-ftime-trace", "-coverage")):
                named.add(word.rpartition("=")[2] if word.startswith("-") else word)
    named -= {command.source, command.output}
    return [path for path in named if os.path.isfile(path) and not path.startswith(temporary)]


def _libraries(programs: list[str], processes: Processes, cache: Cache) -> list[str]:
    def learn() -> list[str]:
        if not shutil.which("ldd"):
            return []
        listing = processes.ask(["ldd", *map(os.path.realpath, programs)])[1]
        found = re.findall(r"=> (/.*) \(0x", listing)
        return sorted({path for path in found if not SYSTEM_LIBRARY.fullmatch(path)})

    loader = [os.environ.get(name) for name in ("LD_LIBRARY_PATH", "LD_PRELOAD")]
    places = ["/etc/ld.so.cache", *(loader[0] or "").split(":"), *programs]
    signatures = [repr(stats.signature(path)) for path in places if os.path.exists(path)]
    key = digests.of_values("libraries", loader, signatures)
    libraries = cache.remember(key, learn)
    return libraries if all(map(os.path.exists, libraries)) else learn()
