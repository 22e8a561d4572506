#!/usr/bin/env python3
"""Check the rules that a compiler cannot: which way includes point, that every op is tested and timed, that every
public name is in the docs, that the reading list is short, and that no object built for one instruction set could lend
its code to another.
Usage: check_structure.py SIMD_OBJECT..."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

SRC = Path("src").resolve()
# What each folder of src/ may include, besides itself. None may include numerics, dist or linalg: those are built on
# top of the core, and a reader can skip them.
BELOW = {
    "tensor": set(),
    "cpu": {"tensor"},
    "cuda": {"tensor"},
    "autograd": {"tensor"},
    "io": {"tensor", "autograd"},
    "functions": {"tensor", "autograd"},
    "nn": {"tensor", "autograd", "functions"},
    "optim": {"tensor", "autograd"},
    "amp": {"tensor", "autograd", "functions", "nn", "optim"},
    "numerics": {"tensor", "autograd", "functions", "nn", "optim", "amp"},
    "dist": {"tensor", "autograd", "functions", "nn", "optim", "amp"},
    "linalg": {"tensor", "autograd", "functions"},
}
READING_LIST_LIMIT = 2000  # lines
# Third-party headers, and the folders that may include each.
CONFINED = {
    r"(unsupported/)?Eigen/": ["cpu/simd", "linalg"],
    r"omp\.h": ["cpu"],
    r"cuda|cublas": ["cuda"],
    "nlohmann/": ["io", "numerics/report"],
    r"mpi\.h": ["dist"],
}


def include_problems() -> Iterator[str]:
    for path in sorted(p for p in SRC.glob("*/**/*") if p.is_file()):
        name = path.relative_to(SRC)
        if name.parts[0] not in BELOW:
            yield f"src/{name} is in a folder that has no place in the layout"
            continue
        for bracket, header in re.findall(r'^#include ([<"])(.*?)[>"]', path.read_text(), re.MULTILINE):
            if bracket == '"':
                target = (path.parent / header).resolve().relative_to(SRC)
                if target.parts[0] not in BELOW[name.parts[0]] | {name.parts[0]}:
                    yield f"src/{name} includes src/{target}, which is not below it"
            else:
                if (SRC / header).is_file():
                    yield f"src/{name} includes <{header}>: use quotes and a relative path"
                for pattern, homes in CONFINED.items():
                    if re.match(pattern, header) and not any(name.is_relative_to(home) for home in homes):
                        yield f"src/{name} includes <{header}>, which belongs in src/{' or src/'.join(homes)}"


def untested_ops() -> Iterator[str]:
    rows = "".join(path.read_text() for path in Path("tests/autograd").glob("*_rows.cpp"))
    paths = [*SRC.glob("autograd/ops/*ops.h"), SRC / "functions/functions.h", SRC / "linalg/linalg.h"]
    headers = "".join(path.read_text() for path in paths)
    ops = re.findall(r"^(?:[A-Z]\w+|std::vector<Tensor>) (\w+)\(", headers, re.M)
    timed = set(re.findall(r"\w+", Path("bench/ops/rows.py").read_text()))
    if not ops:
        yield "src/autograd/ops/*ops.h declare no op, so this check is out of date"
    for op in ops:
        if not re.search(rf'(?:"(?:linalg::)?|[A-Z]\(){op}[", )]', rows):
            yield f"{op} has no row in the op table"
        if op not in timed:
            yield f"{op} has no row in bench/ops/rows.py"


def undocumented_names() -> Iterator[str]:
    manual = set(re.findall(r"\w+", "".join(path.read_text() for path in Path("docs").glob("*.md"))))
    headers = [SRC / "mantissa_eigen.h"]
    for header in headers:
        text = header.read_text()
        included = {(header.parent / name).resolve() for name in re.findall(r'^#include "(.*)"', text, re.M)}
        headers += sorted(included - set(headers))
        text = re.sub(
            r"^namespace (mantissa::)?detail \{\n([^\n]*\n\}\n|.*?^\}  // namespace)", "", text, flags=re.M | re.S
        )
        text = re.sub(r"//.*", "", re.sub(r"^ private:.*?^\};", "", text, flags=re.M | re.S))
        for name in re.findall(
            r"^ {0,2}(?:(?:class|struct|enum class) (?=\w+[^;\n]*\{)|[\w:<>&*]+(?: [\w:<>&*]+)* (?=\w+\())(\w+)",
            text,
            re.M,
        ):
            if name not in manual | {"operator", "requires"}:
                yield f"{name} in src/{header.relative_to(SRC)} is public, but the docs do not name it"


def reading_list_problems() -> Iterator[str]:
    """The table under that heading names files in backticks, relative to src/."""
    section = re.search(
        r"^## The reading list\n(.*?)(?=^## |\Z)", Path("docs/architecture.md").read_text(), re.M | re.S
    )
    table = "".join(re.findall(r"^\|.*", section[1], re.M)) if section else ""
    names = sorted({name for name in re.findall(r"`([^`]*)`", table) if re.search(r"\.(h|cpp|cu|cuh)$", name)})
    if not names:
        yield 'docs/architecture.md has no table of files under "## The reading list"'
    yield from (f"src/{name} is on the reading list, but is missing" for name in names if not (SRC / name).is_file())
    lines = sum(len((SRC / name).read_text().splitlines()) for name in names if (SRC / name).is_file())
    if lines >= READING_LIST_LIMIT:
        yield f"the reading list has {lines} lines, and must stay under {READING_LIST_LIMIT}"


def shared_symbols(objects: list[str]) -> Iterator[str]:
    """The linker keeps one copy of each weak function, so each must carry its instruction set in its name."""
    for path in objects:
        isa = Path(path).suffixes[-2][1:]
        if isa == "baseline":
            continue
        for line in subprocess.run(["nm", "-C", path], capture_output=True, text=True, check=True).stdout.splitlines():
            kind, symbol = line[17], line[19:]
            if kind == "W" and f"{isa}::" not in symbol and symbol != "__clang_call_terminate":
                yield f"{path} has the weak symbol {symbol}"


def main() -> None:
    problems = [*include_problems(), *untested_ops(), *undocumented_names(), *reading_list_problems()]
    problems += shared_symbols(sys.argv[1:])
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
