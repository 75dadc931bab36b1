"""The shell of a self-contained HTML page: escaping, tables, and one style sheet for light and dark.

A plain string is always text and is escaped; only what `tag` returns is markup.
"""

import html
from collections.abc import Iterable, Sequence
from pathlib import Path

from buildkit.base import files
from buildkit.base.secrets import redact

_STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --dim: #5a636e; --line: #d5dae0;
  --panel: #f4f6f8; --green: #17753a; --yellow: #8a6100; --red: #c0232e; --grey: #5a636e; --blue: #1a5fc4;
  --green-fill: #dcf5e3; --yellow-fill: #fff2bf; --red-fill: #ffe1e1; --grey-fill: #e9ecef; }
@media (prefers-color-scheme: dark) {
  :root { --page: #12161c; --ink: #e3e8ee; --dim: #9aa4b0; --line: #343c46; --panel: #1b212a;
    --green: #5fd083; --yellow: #e8bb45; --red: #ff8a85; --grey: #9aa4b0; --blue: #79b2ff;
    --green-fill: #15321f; --yellow-fill: #382d0d; --red-fill: #421a1b; --grey-fill: #262d36; } }
body { margin: 2rem auto; padding: 0 1rem; max-width: 76rem; background: var(--page); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; }
h1 { font-size: 1.5rem; margin-bottom: .25rem; }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; }
p { margin: .4rem 0; overflow-wrap: anywhere; }
code, pre { font: 13px/1.4 ui-monospace, monospace; }
pre { background: var(--panel); padding: .75rem; border-radius: 6px; overflow-x: auto; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .6rem; text-align: left; vertical-align: top; border-bottom: 1px solid var(--line); }
th { color: var(--dim); font-weight: 600; white-space: nowrap; }
.dim { color: var(--dim); }
.nowrap { white-space: nowrap; }
.badge { display: inline-block; margin: 1px 4px 1px 0; padding: 0 .45rem; border-radius: 4px; font-size: 13px;
  white-space: nowrap; color: var(--tone); background: var(--fill); }
.badges { min-width: 11rem; }
.badges .badge { white-space: normal; overflow-wrap: anywhere; }
.green { --tone: var(--green); --fill: var(--green-fill); }
.yellow { --tone: var(--yellow); --fill: var(--yellow-fill); }
.red { --tone: var(--red); --fill: var(--red-fill); }
.grey { --tone: var(--grey); --fill: var(--grey-fill); }
svg { width: 100%; max-width: 60rem; height: auto; }
svg text { fill: var(--dim); font-size: 12px; }
"""


class Markup(str):
    """Text that is HTML already."""


def join(children: Iterable[str]) -> Markup:
    return Markup("".join(c if isinstance(c, Markup) else html.escape(redact(c)) for c in children))


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """An element. Of its attributes, `class_` becomes `class`, and `text_anchor` becomes `text-anchor`."""
    pairs = (f' {key.rstrip("_").replace("_", "-")}="{join([str(v)])}"' for key, v in attributes.items())
    return Markup(f"<{name}{''.join(pairs)}>{join(children)}</{name}>")


def note(text: str) -> Markup:
    return tag("p", text, class_="dim")


def nowrap(text: str) -> Markup:
    return tag("span", text, class_="nowrap")


def badge(text: str, colour: str) -> Markup:
    """A word on a colour: green, yellow, red or grey."""
    return tag("span", text, class_=f"badge {colour}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", title) for title in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="scroll")


def write(path: Path, title: str, *body: str) -> None:
    """Writes a page that runs no script and loads nothing, so that it can be mailed, and opened anywhere."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    document = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"{tag('title', title)}<style>{_STYLE}</style></head>\n"
        f"{tag('body', tag('h1', title), *body)}</html>\n"
    )
    # File names need not be valid UTF-8.
    files.write(path, document.encode("utf-8", "replace"))
