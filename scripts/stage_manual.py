"""Write the website's sources: docs/, the pages from outside it, and the generated references."""

import io
import json
import os
import posixpath
import re
import shutil
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import xrayfuse
from xrayfuse import cli

ROOT = Path(__file__).parents[1]
OUTPUT_DIRECTORY = ROOT / "build/manual"
# Files elsewhere in the repository, and their pages in the site.
EXTERNAL_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "LICENSE": "licence.md",
    **{
        card.relative_to(ROOT).as_posix(): f"cards/{card.name}"
        for card in ROOT.glob("xrayfuse/*/*-card.md")
    },
}
MEMBERS = {
    "Run": ["metrics", "predictions", "model", "predict"],
    "XrayClassifier": ["fit", "predict_proba", "predict"],
    "XrayRegressor": ["fit", "predict"],
}
LOCAL_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#]+")


def main() -> None:
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    shutil.copytree(ROOT / "docs", OUTPUT_DIRECTORY)
    manual_pages = {
        file.relative_to(ROOT).as_posix(): file.relative_to(ROOT / "docs").as_posix()
        for file in ROOT.glob("docs/**/*.md")
    }
    for source, page in (manual_pages | EXTERNAL_PAGES).items():
        (OUTPUT_DIRECTORY / page).parent.mkdir(exist_ok=True)
        (OUTPUT_DIRECTORY / page).write_text(render_page(source, page), "utf-8")


def render_page(source: str, page: str) -> str:
    """Return the Markdown of the site's `page`, from the repository's file `source`."""

    def rewrite_link(link: re.Match[str]) -> str:
        """Convert a link between repository files to one between site pages."""
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[0]))
        target = EXTERNAL_PAGES.get(target, target.removeprefix("docs/"))
        return posixpath.relpath(target, posixpath.dirname(page) or ".")

    markdown = LOCAL_LINK.sub(rewrite_link, (ROOT / source).read_text("utf-8"))
    # GitHub needs a bar in a table's code to be escaped, but here the backslash would show.
    markdown = re.sub(r"(?m)^\|.*", lambda row: row[0].replace(r"\|", "|"), markdown)
    for marker, generate in {
        "<!-- commands -->": render_commands,
        "<!-- functions -->": render_functions,
    }.items():
        if marker in markdown:
            markdown = markdown.replace(marker, generate())
    return markdown


def render_commands() -> str:
    """Return each command's --help. An option group that commands share is shown once."""
    parts, first_commands = [], {}
    for command in cli.COMMANDS:
        sections, shared = [], []
        for section in capture_help(command).split("\n\n"):
            group = re.search(r"(?m)^  (--\w+)\.\w", section)
            if group and (first := first_commands.setdefault(section, command)) != command:
                shared.append(f"It also has the `{group[1]}.*` options of [`{first}`](#{first}).")
            else:
                sections.append(section)
        parts += [f"## {command}", "```text\n" + "\n\n".join(sections) + "\n```", *shared]
    return "\n\n".join(parts)


def capture_help(command: str) -> str:
    with (
        patch.dict(os.environ, COLUMNS="88", NO_COLOR="1"),
        redirect_stdout(io.StringIO()) as text,
        suppress(SystemExit),
    ):
        cli.main([command, "--help"])
    return text.getvalue().strip()


def render_functions() -> str:
    """Return mkdocstrings directives with full paths, since public names are imported lazily."""
    targets = {name: target.replace(":", ".") for name, target in xrayfuse._PUBLIC.items()}
    targets["XrayfuseError"] = "errors.XrayfuseError"
    entries = []
    for name, target in targets.items():
        options = {
            "heading": f"xrayfuse.{name}",
            "heading_level": 2,
            "toc_label": name,
            "members": MEMBERS.get(name, False),
            "show_signature": target.endswith(f".{name}"),  # It would show the inner name.
        }
        entries.append(f"::: xrayfuse.{target}\n    options: {json.dumps(options)}")
    return "\n\n".join(entries)


if __name__ == "__main__":
    main()
