"""Renders search results as a self-contained HTML file."""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from .index import PhotoHit
from .photos import create_thumbnail_uri

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif; }
body { max-width: 1400px; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; overflow-wrap: anywhere; }
ol { display: grid; grid-template-columns: repeat(auto-fill, minmax(220px, 1fr)); gap: 1.25rem; padding: 0; }
li { list-style: none; min-width: 0; }
a { color: inherit; text-decoration: none; }
a:hover span { text-decoration: underline; }
img, .missing { display: block; width: 100%; aspect-ratio: 1; background: #8882; border-radius: 6px; }
img { object-fit: contain; }
.missing { display: grid; place-items: center; }
p { display: flex; justify-content: space-between; gap: .75rem; margin: .4rem 0 0; }
span { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
data { opacity: .7; font-variant-numeric: tabular-nums; }
"""


def render_results_page(title: str, hits: Sequence[PhotoHit], captions: Mapping[Path, str]) -> bytes:
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
<h1>{escape(title)}</h1>
<ol>
{"".join(_render_item(rank, hit, captions.get(hit.path)) for rank, hit in enumerate(hits, 1))}</ol>
</html>
""".encode(errors="replace")


def _render_item(rank: int, hit: PhotoHit, caption: str | None) -> str:
    description = f"{hit.path.name}: {caption}" if caption else hit.path.name
    try:
        image_html = f'<img src="{create_thumbnail_uri(hit.path)}" alt="{escape(description)}">'
    except ValueError:
        image_html = '<div class="missing">cannot be read</div>'
    label = f'<span>{rank}. {escape(hit.path.name)}</span><data value="{hit.score:.3f}">{hit.score:.3f}</data>'
    attributes = f'href="{escape(hit.path.as_uri())}" title="{escape(str(hit.path))}"'
    return f"<li><a {attributes}>{image_html}<p>{label}</p></a></li>\n"
