"""Finding the final answer in a worked solution, and reading it as a number where it is one."""

import re
from fractions import Fraction

_LONGEST_NUMBER = 1000
_CONTEXT = 32
# Commas must group digits in threes.
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# A sign counts unless it follows a word or a number, as in "5-3".
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)}}])-[$€£]?)?(?P<digits>(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}}(?!\d))?)(?:/(?P<below>{_DECIMAL}))?"
    rf"(?: +(?P<scale>(?ai:{'|'.join(_SCALES)}))\b)?"
)
_AS_PLAIN_TEXT = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        ("\u2212", "-"),
        (r"(?<=\d)(?:\{,\}|,\\!\s?|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\\[dt]?frac(\d)(\d)", r"\\frac{\1}{\2}"),
        # A space keeps the whole part of a mixed number apart.
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac\{(-?[\d,.]+)\}\{([\d,.]+)\}", r"\1/\2"),
        # Degrees, and the powers of units, are not part of the number.
        (r"\^\{?\\circ\}?|°", ""),
        (r"(?<![a-z])([ckm]?m|ft|in|units?)(\}?)(?:\^[23]|\^\{[23]\}|[²³])", r" \1\2"),
        (r"\\(?:text(?:bf|rm)?|math(?:bf|rm)|mbox)\{([^{}]*)\}", r" \1 "),
        (r"\\([$%])", r"\1"),
        (r"\\[()[\],;! ]|\*\*(?!\d)|(?<!\d)\*\*", " "),
    ]
]
# What makes a number only a part of its expression, such as `\sqrt{3}`, `2\pi`, `3:45` or `2 1/2`.
_BOUND_BEFORE = re.compile(r"(?:[\^_√/]|\d[:.]|\*\*|\}\s*\{|\\[a-z]+\{|sqrt|\\(?:log|ln|sin|cos|tan))[\s{(]*$")
_BOUND_AFTER = re.compile(r"\s*(?:[\^√π²³]|\\(?:sqrt|pi|[dt]?frac)(?![a-z]))|[a-z]\^|\}\{")
# What makes it one of several answers, as in `3 or 4` and `x = 2, y = 3`.
_VARIABLE = r"[a-z]\w? ?=[\s$]*"
_JOINT = rf"[\s$%]*(?:,? ?\b(?:or|and)\b[\s$]*(?:{_VARIABLE})?|[,;][\s$]*{_VARIABLE})"
_LISTED_BEFORE, _LISTED_AFTER = re.compile(rf"\d{_JOINT}$"), re.compile(rf"{_JOINT}-?\d")
_WHOLE_PART = re.compile(r"\d $")
_BEFORE_ALONE = re.compile(r"[\s$€£]*")
_UNIT = r"(?!pi\b)(?:[^\W\d_]{2,}+|[ghlms]\b)"
_AFTER_ALONE = re.compile(rf"[$€£%]*+(?:[\s/]++(?:{_UNIT}|[$€£%]))*+[\s.$]*")

_HEADING = re.compile(
    r"^[ \t]*#+[ \t*]*(?:(?:step|part|case|method|approach|option|example|problem|question) ?\d+|\d+[.)][ *]+[^\W\d])",
    re.IGNORECASE | re.MULTILINE,
)
_WORD = re.compile(r"(?<![\\{\w])(?!(?:sqrt|sin|cos|tan|log|ln|pi|exp)\b)[^\W\d_]{2,}\b")


def without_asides(text: str) -> str:
    """The text without what is no answer: reasoning that more text follows, and headings such as `#### Step 1`."""
    return _HEADING.sub("Step", text.rpartition("</think>")[2].strip() or text)


def marked_answer(text: str) -> str | None:
    r"""What the text marks as its answer: in `<answer>` tags, after GSM8K's `####`, or in `\boxed{}`."""
    inside, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in inside:
        inside = inside.rpartition("<answer>")[2]
        return marked_answer(inside.replace("</answer>", "")) or inside.strip()
    _, mark, tail = text.rpartition("####")
    line, _, rest = tail.strip().partition("\n")
    is_heading = bool(rest) and bool(_WORD.match(line.lstrip("* ")))
    if mark and line and not is_heading:
        return _last_boxed(line) or line.strip()
    return _last_boxed(text)


def _last_boxed(text: str) -> str | None:
    _, found, tail = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", tail if found else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return tail[: brace.start()]
    return None


def has_words(text: str) -> bool:
    return bool(_WORD.search(text))


def after_last_word(text: str) -> str:
    return _WORD.split(text)[-1]


def plain_number(text: str) -> Fraction | None:
    """The number that `text` is, apart from a currency or a unit."""
    text = _plain(text)
    found = _NUMBER.search(text)
    if found and _BEFORE_ALONE.fullmatch(text, 0, found.start()) and _AFTER_ALONE.fullmatch(text, found.end()):
        return _value(found)
    return None


def final_number(text: str) -> Fraction | None:
    r"""The number that the text marks as its answer, or else its last. None if that is part of more, as in `2\pi`."""
    text = without_asides(text)
    if (marked := marked_answer(text)) is not None and re.search(r"\d|\\", marked):
        return _stated_number(marked, 0)
    return _number_in(_plain(text), -1)


def expected_number(answer: str) -> Fraction | None:
    """As `final_number`, but None too for an answer that is only a formula, such as `x + 1` or `(1, 2)`."""
    return final_number(answer) if has_words(answer) or marked_answer(answer) else _stated_number(answer, -1)


def _stated_number(statement: str, index: int) -> Fraction | None:
    left, equals, result = statement.rpartition("=")
    if _LISTED_BEFORE.search(_plain(left[-_CONTEXT:]) + equals):
        return None
    if (number := plain_number(result)) is not None:
        return number
    return _number_in(_plain(result), index) if has_words(result) else None


def _number_in(text: str, index: int) -> Fraction | None:
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    found = numbers[index]
    before = text[max(found.start() - _CONTEXT, 0) : found.start()]
    is_mixed = found["below"] and _WHOLE_PART.search(re.sub(" +", " ", before))
    if is_mixed or _BOUND_BEFORE.search(before) or _BOUND_AFTER.match(text, found.end()):
        return None
    if _LISTED_BEFORE.search(before) or _LISTED_AFTER.match(text, found.end()):
        return None
    return _value(found)


def _plain(text: str) -> str:
    for pattern, replacement in _AS_PLAIN_TEXT:
        text = pattern.sub(replacement, text)
    return text


def _value(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > _LONGEST_NUMBER:
        return None
    try:
        value = Fraction(found["digits"].replace(",", "")) / Fraction((found["below"] or "1").replace(",", ""))
    except (ValueError, ZeroDivisionError):
        return None
    value *= _SCALES[found["scale"].casefold()] if found["scale"] else 1
    return -value if found["sign"] else value
