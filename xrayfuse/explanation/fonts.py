"""Finds a font for each character, so that labels and file names in any script can be drawn."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager


@cache
def find_font(character: str) -> font_manager.FontEntry | None:
    """Return Matplotlib's DejaVu Sans, or else any installed font that contains `character`."""
    for font in _list_fonts():
        with suppress(OSError, RuntimeError):  # The font is damaged, or has been removed.
            if font_manager.get_font(font.fname).get_char_index(ord(character)):
                return font
    return None


@cache
def _list_fonts() -> list[font_manager.FontEntry]:
    """Return the fonts, regular styles first, except "Last Resort", which has only placeholders."""
    fonts = font_manager.fontManager.ttflist
    fonts = [font for font in fonts if "lastresort" not in font.name.lower().replace(" ", "")]
    default = str(font_manager.findfont("DejaVu Sans"))
    return sorted(fonts, key=lambda f: (f.fname != default, f.style != "normal", f.weight != 400))
