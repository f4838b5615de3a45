"""The page's style and script, the plotting library of a comparison, and the policy that allows only these."""

import base64
import functools
import hashlib
import importlib.util
import re
from pathlib import Path

_STATIC = Path(__file__).with_name("static")
_DRAWING = ("section.js", "sketch.js", "plot.js", "curves.js", "grid.js", "history.js")
_SCRIPTS = {
    "page.js": ("dom.js", "sources.js", *_DRAWING, "place.js", "page.js"),
    "compare.js": ("dom.js", "sources.js", "compare.js"),
}

MEDIA_TYPES = {
    "page.css": "text/css",
    "page.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}


def path_of_plotly() -> Path:
    """Only the script of the `plotly` package is used, so the package is found and never imported."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin, "plotly is a dependency"
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


@functools.cache
def unwanted_styles() -> list[str]:
    """The ids of the style elements that plotly's script adds, for its maps, unless the page has such an id already."""
    found = re.findall(rb'getElementById\("([0-9a-f]{64})"\)', path_of_plotly().read_bytes())
    return [each.decode() for each in found]


def read(name: str) -> bytes:
    """One of MEDIA_TYPES, or one of a comparison's two scripts."""
    if name == "plotly.js":
        return path_of_plotly().read_bytes()
    return b"\n".join((_STATIC / file).read_bytes() for file in _SCRIPTS.get(name, (name,)))


@functools.cache
def url(name: str) -> str:
    """Relative, for proxies that add a prefix. It changes with the content, so browsers may keep it for good."""
    return f"static/{name}?{hashlib.sha256(read(name)).hexdigest()[:12]}"


def digest(content: bytes) -> str:
    """As a Content-Security-Policy names an inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(content).digest()).decode()}'"


def policy(scripts: str, styles: str, more: str) -> str:
    # plotly adds an empty style element, and fills it through the object model.
    sources = f"script-src {scripts}; style-src {styles} {digest(b'')}"
    return f"default-src 'none'; {sources}; {more}; base-uri 'none'; form-action 'none'"
