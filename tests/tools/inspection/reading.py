"""Reading what is shown."""

import itertools
from html.parser import HTMLParser

HOSTILE = '</i><script>alert(1)</script><img src=x onerror="a">\'[red]:smile:{{7*7}}\x1b[2J\x07\x9b\r\u202e\u2066&lt;'
SPELT = HOSTILE.replace("\x1b[2J\x07\x9b\r\u202e\u2066", r"\x1b[2J\x07\x9b\x0d\u202e\u2066")
CONTROLS = set("\x1b\x07\x9b\r\u202e\u2066")


def runs(part):
    """Each run of one kind as its text, or as the number of its slots if it has none."""
    groups = [(kind, list(run)) for kind, run in itertools.groupby(part["tokens"], lambda token: token["kind"])]
    return [(kind, "".join(x["text"] for x in run) or sum(x["count"] for x in run)) for kind, run in groups]


def parts(row):
    return {part["name"]: runs(part) for entry in row["entries"] for part in entry["parts"]}


def tokens(row):
    return [token for entry in row["entries"] for part in entry["parts"] for token in part["tokens"]]


def findings(split):
    return {x["reason"]: [n for places in x["places"] for n in places["numbers"]] for x in split["findings"]}


class Page(HTMLParser):
    """A page's text and elements. Reading one checks that it can neither run nor fetch anything."""

    def __init__(self, html):
        super().__init__()
        self.text, self.elements = "", []
        self.feed(html)
        assert not CONTROLS & set(html)
        assert not {"script", "link", "iframe", "object"} & {tag for tag, _ in self.elements}
        assert not any(mark in html.partition("</style>")[0] for mark in ("url(", "@import"))
        for _, attributes in self.elements:
            assert not any(name.startswith("on") for name in attributes)
            assert attributes.get("src", "data:").startswith("data:")
            assert attributes.get("href", "#").startswith("#")

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]
