"""Renders an explanation as one labelled figure."""

import unicodedata
from functools import cache
from itertools import groupby

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import binary_erosion

from xrayfuse.explanation.explanation import Explanation
from xrayfuse.explanation.fonts import find_font
from xrayfuse.io.resizing import resize

Colour = tuple[int, int, int]

PANEL_SIZE, MARGIN, LINE_HEIGHT = 448, 24, 26
BACKGROUND = (17, 20, 26)
TEXT = (236, 239, 244)
MUTED_TEXT = (150, 159, 174)
BAR_TRACK = (42, 48, 60)
# Orange and blue are distinguishable with colour blindness.
POSITIVE = (255, 112, 24)
HIGHLIGHT = (255, 226, 96)
NEGATIVE = (56, 140, 255)
OUTLINE = (96, 226, 196)
MAX_OPACITY = 0.8
MAX_BARS = 8


def draw(explanation: Explanation, title: str = "") -> Image.Image:
    """Return the image, its evidence map and each Grad-CAM side by side, above bar charts."""
    panels, charts = _build_panels(explanation), _build_charts(explanation)
    warnings = _format_warnings(explanation)
    width = MARGIN + len(panels) * (PANEL_SIZE + MARGIN)
    panels_top = MARGIN + (3 + len(warnings)) * LINE_HEIGHT
    charts_top = panels_top + panels[0][2].height + 3 * LINE_HEIGHT
    height = charts_top + (1 + max(map(len, charts.values()))) * LINE_HEIGHT + MARGIN
    figure = Image.new("RGB", (width, height), BACKGROUND)
    canvas, max_width = ImageDraw.Draw(figure), width - 2 * MARGIN

    prefix, colour = ("Not a diagnosis: ", MUTED_TEXT) if explanation.unusual else ("", TEXT)
    _draw_text(canvas, MARGIN, MARGIN + 8, prefix + explanation.caption, max_width, colour, size=28)
    _draw_text(canvas, MARGIN, MARGIN + LINE_HEIGHT + 14, title, max_width, MUTED_TEXT)
    for row, warning in enumerate(warnings, 2):
        _draw_text(canvas, MARGIN, MARGIN + row * LINE_HEIGHT + 14, warning, max_width, HIGHLIGHT)
    for column, (heading, caption, image) in enumerate(panels):
        left = MARGIN + column * (PANEL_SIZE + MARGIN)
        _draw_text(canvas, left, panels_top + 8, heading, PANEL_SIZE, size=17)
        figure.paste(image, (left + (PANEL_SIZE - image.width) // 2, panels_top + LINE_HEIGHT))
        caption_y = panels_top + image.height + LINE_HEIGHT + 16
        _draw_text(canvas, left, caption_y, caption, PANEL_SIZE, MUTED_TEXT, 13)
    stride = (width - MARGIN) // 3
    for column, (heading, bars) in enumerate(charts.items()):
        _draw_bars(canvas, MARGIN + column * stride, charts_top, stride - MARGIN, heading, bars)
    return figure


def draw_overlay(pixels: np.ndarray, values: np.ndarray) -> Image.Image:
    """Overlay `values`, scaled to [-1, 1], on `pixels`: positive in orange, negative in blue."""
    scaled = values / (abs(values).max() or 1)
    ramps = np.transpose([NEGATIVE, POSITIVE, POSITIVE, HIGHLIGHT])
    colours = np.dstack([np.interp(scaled, [-1e-6, 0, 0.7, 1], ramp) for ramp in ramps])
    opacity = MAX_OPACITY * scaled[..., None] ** 2  # Weak evidence stays nearly transparent.
    return _to_rgb_image(pixels[..., None] * 220 * (1 - opacity) + colours * opacity)


def draw_outline(pixels: np.ndarray, lungs: np.ndarray | None) -> Image.Image:
    """Return `pixels` in RGB, with the contour of the mask `lungs`."""
    colours = np.dstack([pixels * 255] * 3)
    if lungs is not None:
        thickness = max(1, round(max(lungs.shape) / 256))
        colours[lungs & ~binary_erosion(lungs, iterations=thickness)] = OUTLINE
    return _to_rgb_image(colours)


def _build_panels(explanation: Explanation) -> list[tuple[str, str, Image.Image]]:
    """Return the heading, caption and image of each panel."""

    def resize_to_panel(values: np.ndarray) -> np.ndarray:
        longest = max(values.shape)
        height, width = (max(1, round(side * PANEL_SIZE / longest)) for side in values.shape)
        return resize(values.astype(np.float32), height, width)

    pixels, evidence = resize_to_panel(explanation.pixels), explanation.evidence
    lungs = None if explanation.lungs is None else resize_to_panel(explanation.lungs) > 0.5
    dimmed = pixels * (0.3 + 0.7 * resize_to_panel(explanation.seen))
    image_caption = "" if lungs is None else "The line marks the lungs."
    image_caption += "" if explanation.seen.all() else " Dimmed parts are not used."
    legend = f"Orange for, blue against; up to {abs(evidence).max():.2g} in {explanation.unit}."
    if not evidence.any():
        legend = "Hiding any one region changes nothing."
    panels = [
        ("Image", image_caption, draw_outline(dimmed, lungs)),
        ("Evidence, whole model", legend, draw_overlay(dimmed, resize_to_panel(evidence))),
    ]
    for name, values in explanation.grad_cams.items():
        caption = "This network alone." if values.any() else "No region supports it."
        panels.append((f"Grad-CAM, {name}", caption, draw_overlay(dimmed, resize_to_panel(values))))
    return panels


def _build_charts(explanation: Explanation) -> dict[str, dict[str, float]]:
    in_lungs = {"Evidence": explanation.evidence_in_lungs, "Area": explanation.area_in_lungs}
    probabilities, target = explanation.probabilities, explanation.target
    ranked = sorted(probabilities, key=lambda name: (name != target, -probabilities[name]))
    charts = {
        "Probability": {name: p for name, p in probabilities.items() if name in ranked[:MAX_BARS]},
        "Share of the decision": explanation.shares,
        "Inside the lungs": in_lungs,
    }
    return {heading: bars for heading, bars in charts.items() if bars}


def _format_warnings(explanation: Explanation) -> list[str]:
    reasons = {
        "This image is unusual": explanation.unusual_reason,
        "The lung mask is implausible": explanation.mask_warning,
    }
    return [f"{warning}: {reason}." for warning, reason in reasons.items() if reason]


def _draw_bars(
    canvas: ImageDraw.ImageDraw,
    left: int,
    top: int,
    width: int,
    heading: str,
    bars: dict[str, float],
) -> None:
    _draw_text(canvas, left, top + 8, heading, width, size=17)
    start, length = left + 130, width - 130 - 56
    for row, (name, value) in enumerate(bars.items(), 1):
        y = top + 10 + row * LINE_HEIGHT
        _draw_text(canvas, left, y, name, start - left - 8, MUTED_TEXT)
        canvas.rounded_rectangle((start, y - 5, start + length, y + 5), 3, BAR_TRACK)
        if (filled := abs(value) * length) >= 1:
            colour = POSITIVE if value > 0 else NEGATIVE
            canvas.rounded_rectangle((start, y - 5, start + round(filled), y + 5), 3, colour)
        _draw_text(canvas, start + length + 8, y, "n/a" if np.isnan(value) else f"{value:z.0%}", 56)


def _draw_text(
    canvas: ImageDraw.ImageDraw,
    left: int,
    centre_y: int,
    text: str,
    max_width: int,
    colour: Colour = TEXT,
    size: int = 15,
) -> None:
    """Draw one line, elided in the middle to `max_width`, as names often differ at the end."""
    line = text = _escape_missing_glyphs(" ".join(text.splitlines()))
    half_length = len(text) // 2
    while half_length > 1 and _measure_width(line, size) > max_width:
        half_length -= 1
        line = f"{text[:half_length]}...{text[-half_length:]}"
    for font, run in _split_font_runs(line, size):
        canvas.text((left, centre_y), run, colour, font, anchor="lm")
        left += round(font.getlength(run))


def _measure_width(text: str, size: int) -> float:
    return sum(font.getlength(run) for font, run in _split_font_runs(text, size))


def _escape_missing_glyphs(text: str) -> str:
    """Replace each character that no installed font contains with its code point."""
    composed = unicodedata.normalize("NFC", text)
    return "".join(char if _find_font_file(char) else f"[U+{ord(char):04X}]" for char in composed)


def _split_font_runs(text: str, size: int) -> list[tuple[ImageFont.FreeTypeFont, str]]:
    """Split `text` into runs of characters that use the same font."""
    return [
        (_load_font(file, size), "".join(chars)) for file, chars in groupby(text, _find_font_file)
    ]


@cache
def _load_font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size - 1)


def _find_font_file(char: str) -> str:
    return font.fname if (font := find_font(char)) else ""


def _to_rgb_image(colours: np.ndarray) -> Image.Image:
    return Image.fromarray(colours.clip(0, 255).round().astype(np.uint8))
