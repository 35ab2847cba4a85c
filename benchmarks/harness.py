"""What the benchmarks share: corpora, the measuring of whole processes, and tables.

The corpora are made once, in FEEDLINE_BENCH_DIR, from Debian's documentation packages:

docs      88 MB of prose, code, CJK text and dictionary entries, in records of about 3 kB
docs-1g   the same, repeated to 1 GB
short-1g  the first 160 characters of each paragraph, repeated to 1 GB
chats     200,000 conversations of one to three exchanges, from the same paragraphs
"""

import compileall
import contextlib
import gzip
import itertools
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

WORK = Path(os.environ.get("FEEDLINE_BENCH_DIR") or Path(__file__).parent / "work").absolute()

FEEDLINE = [sys.executable, "-m", "feedline"]

# Folders beside the environment: `make bench-env` fills the first, and `make test` the second.
PEERS = Path(sys.prefix, "peers")
TOKENIZERS_1 = Path(sys.prefix, "tokenizers-1")

_PACKAGES = ("linux-doc-6.1", "python3.11-doc", "perl-doc", "dict-gcide")
_BREAK = "\n\n"


# An installed package has its bytecode, and a checkout may not.
compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)
sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for `support`


def corpus(name):
    """The path of a corpus, which is built unless it is there already."""
    builders = {"docs": _docs, "docs-1g": _docs_repeated, "short-1g": _short_repeated}
    build = (builders | {"chats": _chats})[name]
    path = WORK / f"{name}.jsonl"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        part = path.with_suffix(".part")
        with part.open("wb") as file:
            file.writelines(build())
        part.rename(path)
    return path


def tokenizer_file(family):
    """The file of a family of tests/support/families.py, at its full size."""
    from support import families

    folder = WORK / "tokenizers" / re.sub(r"\W+", "-", family)
    if built := list(folder.glob("tokenizer.*")):
        return built[0]
    return families.write(families.FAMILIES[family](None), folder)


def with_path(*folders):
    """The start of a command that has these folders in front of its PYTHONPATH."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return ["env", "PYTHONPATH=" + os.pathsep.join(filter(None, [*map(str, folders), *inherited]))]


def _docs():
    for name, text in _package_texts():
        held, characters = [], 0
        paragraphs = text.split(_BREAK)
        for number, paragraph in enumerate(paragraphs, 1):
            held.append(paragraph)
            characters += len(paragraph)
            if characters > 3000 or (characters and number == len(paragraphs)):
                yield _line(source=name, text=_BREAK.join(held))
                held, characters = [], 0


def _docs_repeated():
    return _gigabyte_of(corpus("docs").read_bytes())


def _short_repeated():
    texts = (json.loads(line)["text"] for line in corpus("docs").read_bytes().splitlines())
    paragraphs = (paragraph for text in texts for paragraph in text.split(_BREAK))
    return _gigabyte_of(b"".join(_line(text=p[:160]) for p in paragraphs if p))


def _chats():
    """A question is the start of a paragraph, and its answer the next three."""
    texts = (json.loads(line)["text"] for line in corpus("docs").read_bytes().splitlines())
    paragraphs = itertools.cycle(p for text in texts for p in text.split(_BREAK) if p.strip())
    for number in range(200_000):
        messages = []
        for _ in range(1 + number % 3):
            question, *answer = itertools.islice(paragraphs, 4)
            messages.append({"role": "user", "content": question[:400]})
            messages.append({"role": "assistant", "content": _BREAK.join(answer)[:2000]})
        yield _line(messages=messages)


def _gigabyte_of(content):
    return [content] * -(-(10**9) // len(content))


def _line(**record):
    return json.dumps(record, ensure_ascii=False).encode() + b"\n"


def _package_texts():
    """(name, text) of each file. The packages are unpacked, not installed."""
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o777)  # under root, apt drops its rights before it writes
        if subprocess.call(["apt-get", "download", "-qq", *_PACKAGES], cwd=scratch):
            sys.exit("The corpora need Debian 12's packages. Run `apt-get update` and try again.")
        tree = Path(scratch, "tree")
        for archive in Path(scratch).glob("*.deb"):
            subprocess.check_call(["dpkg-deb", "--extract", archive, tree])
        for pattern in ("*.rst.txt", "*.pod"):
            for path in filter(Path.is_file, sorted(tree.rglob(pattern))):
                yield path.name, path.read_text(encoding="utf-8", errors="replace")
        dictionary = gzip.decompress((tree / "usr/share/dictd/gcide.dict.dz").read_bytes())
        yield "gcide", dictionary.decode(errors="replace")


def measure(argv, env=None):
    """Run a command to its end: (seconds, peak MB, standard output). `env` adds variables.

    The peak is that of the whole process tree: the largest sum of proportional set sizes, which
    counts a shared page once, or any one process's peak resident size if that is larger. Pages of
    mapped files count. Sampling takes at most 2% of one core.
    """
    argv = [str(word) for word in argv]
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    done, samples = threading.Event(), [0]
    start = time.perf_counter()
    process = subprocess.Popen(
        argv, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace"
    )
    watcher = threading.Thread(target=_watch, args=(process.pid, done, samples), daemon=True)
    watcher.start()
    output, errors = process.communicate()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    if process.returncode:
        raise RuntimeError(f"{shlex.join(argv)} ended with {process.returncode}:\n{errors[-4000:]}")
    return seconds, max(samples) / 1e6, output


def race(commands, output, rounds):
    """Run named commands in turn, each into an empty `output` folder and with clean disks.

    Gives (name, median seconds, that over the first command's, peak MB) for each.
    """
    runs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, argv in commands.items():
            shutil.rmtree(output, ignore_errors=True)
            output.mkdir(parents=True)
            os.sync()
            runs[name].append(measure(argv))
    seconds = [statistics.median(run[0] for run in results) for results in runs.values()]
    return [
        (name, median, median / seconds[0], max(run[1] for run in runs[name]))
        for name, median in zip(runs, seconds, strict=True)
    ]


def _watch(root, done, samples):
    pause = 0.01
    while not done.wait(pause):
        start = time.thread_time()
        tree = list(_tree(root))
        samples += [_bytes(pid, "status", "VmHWM:") for pid in tree]
        if len(tree) > 1:  # this walks the page tables, and for one process adds nothing
            samples.append(sum(_bytes(pid, "smaps_rollup", "Pss:") for pid in tree))
        pause = max(0.01, 50 * (time.thread_time() - start))


def _tree(pid):
    yield pid
    with contextlib.suppress(OSError):  # it has just ended
        for thread in os.listdir(f"/proc/{pid}/task"):
            for child in _proc(pid, f"task/{thread}/children").split():
                yield from _tree(int(child))


def _bytes(pid, file, field):
    lines = _proc(pid, file).splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _proc(pid, file):
    try:
        return Path(f"/proc/{pid}/{file}").read_text()
    except OSError:
        return ""


def table(header, rows):
    """Print a Markdown table."""
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print(flush=True)


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)
