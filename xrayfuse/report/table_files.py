"""Convert a score table to a DataFrame or to LaTeX."""

from typing import Any

import pandas as pd

from xrayfuse.report.tables import FormattedScore, Table

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # LaTeX would parse these as arguments of the preceding row terminator.
        "[": "{[}",
        "*": "{*}",
        "\n": " ",
        "\r": " ",
        "–": "--",
        "−": "$-$",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
    }
)


def to_dataframe(table: Table) -> pd.DataFrame:
    """Expand each score to value, low and high columns. Proportions are in percent."""
    columns: list[pd.Series] = []
    for header, cells in zip(table.headers, zip(*table.rows, strict=True), strict=True):
        if any(isinstance(cell, FormattedScore) for cell in cells):
            numbers: list[Any] = [
                cell.scaled_values for cell in cells if isinstance(cell, FormattedScore)
            ]
            names = [header, f"{header}, low", f"{header}, high"]
            columns += [column for _, column in pd.DataFrame(numbers, columns=names).items()]
        else:
            columns.append(pd.Series(cells, name=header))
    return pd.concat(columns, axis=1)


def to_latex(table: Table) -> str:
    """Return a booktabs `tabular` environment, without a caption."""

    def format_row(cells: list[Any]) -> str:
        return " & ".join(str(cell).translate(LATEX_ESCAPES) for cell in cells) + r" \\"

    description = " ".join(f"{table.title}. {table.note}".strip(". ").split())
    lines = [
        f"% Needs \\usepackage{{booktabs}}. {description}".strip(),
        f"\\begin{{tabular}}{{l{'r' * (len(table.headers) - 1)}}}",
        r"\toprule",
        format_row(table.headers),
        r"\midrule",
        *map(format_row, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
