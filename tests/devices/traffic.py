"""The collectives of a program that the CPU's compiler has partitioned, and the loops that they stand in."""

import math
import re
from typing import NamedTuple

import numpy as np

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_BYTES = {"pred": 1, "s8": 1, "u8": 1, "bf16": 2, "f16": 2}


class Collective(NamedTuple):
    kind: str
    arrays: str
    bytes: int
    """On one device, of the larger of its input and its output."""
    trips: tuple[int | None, ...]
    """Of each loop around it, outermost first. None where the data decides."""
    groups: frozenset[frozenset[int]]
    """The devices that talk to each other, by their places in the flattened mesh."""
    source: str

    def total(self, unknown_trips=1):
        return self.bytes * math.prod(trips or unknown_trips for trips in self.trips)


def traffic(compiled):
    bodies = {}
    for line in compiled.as_text().splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            lines = bodies["ENTRY" if head[1] else head[2]] = []
        elif line.startswith(" "):
            lines.append(line)

    def walk(name, trips):
        for line in bodies[name]:
            if found := re.search(rf" = (.*?) ({_KINDS})(?:-start)?\(", line):
                yield _collective(found[2], found[1], line, trips)
            elif body := re.search(r" while\(.*body=%([\w.-]+)", line):
                count = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                yield from walk(body[1], (*trips, int(count[1]) if count else None))
            elif called := re.search(r" (?:conditional|call)\(.*?\), (.*)", line):
                for callee in re.findall(r"%([\w.-]+)", called[1]):
                    yield from walk(callee, trips)

    return list(walk("ENTRY", ()))


def _collective(kind, result, line, trips):
    arrays, groups = re.findall(r"(\w+)\[([\d,]*)\]", result), _groups(line)
    size = sum(_BYTES.get(dtype, 4) * math.prod(_numbers(shape)) for dtype, shape in arrays)
    if kind == "reduce-scatter":
        size *= len(groups[0])
    source = re.search(r'op_name="(.*?)"', line)
    names = " ".join(f"{dtype}[{shape}]" for dtype, shape in arrays)
    return Collective(kind, names, size, trips, frozenset(map(frozenset, groups)), source[1] if source else "")


def _groups(line):
    """XLA lists the groups, or gives them as a transposed count, or as axes of a mesh."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", line):
        return [_numbers(group) for group in listed[1].split("},")]
    if counted := re.search(r"replica_groups=(\[[\d,]+\])<=(\[[\d,]+\])(T\([\d,]+\))?", line):
        return _count(counted[2], counted[3]).reshape(_numbers(counted[1])).tolist()
    mesh = re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((\[[\d,]+\])(T\([\d,]+\))?\))? \{(.*?)\}", line)
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
    devices = _count(mesh[2], mesh[3]) if mesh[2] else np.arange(math.prod(sizes.values()))
    assert ":" not in mesh[4], line
    along = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", mesh[4])]
    devices = np.moveaxis(devices.reshape(*sizes.values()), along, range(-len(along), 0))
    return devices.reshape(-1, math.prod(devices.shape[-len(along) :])).tolist()


def _count(shape, order):
    return (
        np.arange(math.prod(_numbers(shape)))
        .reshape(_numbers(shape))
        .transpose(_numbers(order) if order else range(len(_numbers(shape))))
    )


def _numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]
