"""HTML macros for the page. Jinja escapes all user-supplied text."""

from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from xrayfuse.app.labels import replace_flags_with_labels
from xrayfuse.report.formatting import format_count
from xrayfuse.report.thumbnails import encode_data_uri


def _format_sentence(text: str) -> str:
    """Capitalise `text`, unless it starts with an identifier, and add a full stop."""
    first_word, _, rest = text.partition(" ")
    text = text[0].upper() + text[1:] if first_word.isalpha() and rest else text
    return text if text.endswith((".", "?")) else f"{text}."


_templates = Environment(
    loader=ChoiceLoader([PackageLoader("xrayfuse.app"), PackageLoader("xrayfuse.report")]),
    autoescape=True,
    undefined=StrictUndefined,
)
_templates.filters |= {
    "sentence": _format_sentence,
    "labelled": replace_flags_with_labels,
    "name": lambda path: Path(path).name,
    "link": lambda file: f"gradio_api/file={quote(str(file))}",
    "uri": partial(encode_data_uri, quality=92, subsampling=0),
    "counted": format_count,
    "share": lambda fraction: f"{fraction:.1%}",
}

# Each macro is a function that returns HTML.
macros: Any = _templates.get_template("macros.html").module
