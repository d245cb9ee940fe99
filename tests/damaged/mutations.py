"""Ways to damage a valid input: as bytes, and as a tree of values."""

import json
import re

LONG = 30_000
"""A run of this length takes a quadratic parser over the time limit, and a linear one nowhere near it."""

_PIECES = [
    *(bytes([byte]) for byte in b"\0\xff\x1b\x0c\r\n\t \"'\\,;|:=.-#[]{}()<>01ae"),
    *(b"\xed\xa0\x80", b"\\ud800", b"\\udcff", b"\\u0000", b"\r\n", b'""', b"null", b"NaN", b"true"),
    *(character.encode() for character in "\ufeff\u2028\u00a0\u0085\u201c\u00b2\u0663\ufdd0\U0001f600"),
]
_NUMBERS = [b"0", b"-1", b"1e999", b"1e-999", b"0x10", b"1_0", b"4294967296", b"9" * 20, b"9" * 400, b"9" * 5000]
_LENGTHS = [b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"\0\0\0\0", b"\0\0\0\0\0\0\0\x40", b"\xff\xff\xff\xff\x07"]
_BRACKETS = [(b"[", b"]"), (b'{"a":', b"}"), (b"(", b")"), (b'[{"role":', b"}]")]
_ENCODINGS = ["utf-16", "utf-16-be", "utf-16-le", "utf-32", "utf-32-be", "utf-8-sig", "utf-7", "cp1252", "cp037"]
_VALUES = [
    *(None, True, False, 0, -1, 2, 0.5, 2**63, 10**400, float("nan"), float("inf")),
    *(
        "",
        " ",
        "\0",
        "\ud800",
        "a\udcff",
        "</s>",
        "</think>",
        "<think>",
        "<image>",
        "user",
        "assistant",
        "tool",
        "text",
    ),
    *([], {}, [[]], [None], [{}], [0, 1], ["a", "b"], {"": ""}, {"\ud800": "\ud800"}),
    # Text that is parsed again, as JSON or as Python.
    *("[{", "{", "[]", "null", "{1: b'x'}", "{1, 2}", "[{(1,): ...}]", "[{'role': 1j}]", '{"a": "\\ud800"}'),
    *('[{"a":' * depth + "0" + "}]" * depth for depth in (40, 90, 300)),
]


def damaged(contents, rng, words=()):
    """`contents` after one to three changes. `words` are pieces of its grammar, which may be put in."""
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        contents = _changed(contents, rng, rng.choice(words if words and rng.random() < 0.5 else _PIECES))
    return contents


def _changed(contents, rng, piece):
    at = rng.randint(0, len(contents))
    # Most of a grammar's decisions are taken beside its punctuation.
    if rng.random() < 0.5 and (edge := re.compile(rb"(?<=\W)").search(contents, at)):
        at = edge.start()
    before, after, width = contents[:at], contents[at:], rng.choice([1, 1, 2, 4, 16, 64])
    weights = {"cut": 2, "flip": 3, "delete": 3, "insert": 8, "splice": 3, "repeat": 1, "run": 1, "nest": 1}
    weights |= {"number": 2, "length": 1, "recode": 1, "noise": 0.3}
    match rng.choices(list(weights), list(weights.values()))[0]:
        case "cut":
            return before
        case "flip":
            return before + bytes(byte ^ 1 << rng.randrange(8) for byte in after[:1]) + after[1:]
        case "delete":
            return before + after[width:]
        case "insert":
            return before + piece + after
        case "splice":
            return before + contents[rng.randint(0, len(contents)) :][: 4 * width] + after[width:]
        case "repeat":
            return before + after[:width] * rng.choice([2, 3, 100, LONG // width]) + after
        case "run":
            return before + piece * max(LONG // len(piece), 1) + rng.choice([after, b""])
        case "nest":
            (opening, closing), depth = rng.choice(_BRACKETS), rng.choice([70, 400, 3000])
            return before + opening * depth + after[:width] + closing * rng.choice([depth, 0]) + after[width:]
        case "number":
            return before + re.sub(rb"\d+", rng.choice(_NUMBERS), after, count=1)
        case "length":
            length = rng.choice(_LENGTHS)
            return before + length + after[len(length) :]
        case "recode":
            return contents.decode(errors="replace").encode(rng.choice(_ENCODINGS), "replace")
        case _:
            return rng.randbytes(4 * width)


def altered(value, rng, keys):
    """`value` with one part replaced, removed, wrapped or written as text, or with one of `keys` added."""
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        if rng.random() < 0.1:
            del value[key]
        else:
            value[key] = altered(value[key], rng, keys)
        return value
    if isinstance(value, dict) and rng.random() < 0.7:
        return value | {rng.choice(keys): rng.choice([*value.values(), rng.choice(_VALUES)])}
    if rng.random() < 0.3:
        return rng.choice([[value], [value, value], {rng.choice(keys): value}, json.dumps(value), repr(value)])
    if rng.random() < 0.03:
        return rng.choice("1 a\n[{,") * LONG + rng.choice(["", "x"])
    return rng.choice(_VALUES)
