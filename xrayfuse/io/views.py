"""Unambiguous words that mark an image as not a frontal chest radiograph.

A reason completes "it is …". It quotes only the words listed here, so it holds no free text.
"""

import re

FRONTAL_WORDS = {"AP", "PA", "FRONTAL", "ANTERO", "POSTERO", "ANTEROPOSTERIOR", "POSTEROANTERIOR"}
# Among other words, these can mean a side or a lobe.
VIEW_CODES = {
    **dict.fromkeys(["L", "LL", "RL"], "a lateral view"),
    **dict.fromkeys(["CC", "MLO"], "a mammographic view"),
    **dict.fromkeys(["RIB", "RIBS"], "a rib view"),
    "EXCLUDE": "an unusable view",  # In PadChest's Projection column.
}
VIEW_WORDS = {
    **dict.fromkeys(["LLD", "RLD", "DECUB", "DECUBITUS"], "a decubitus view"),
    **dict.fromkeys(["LLO", "RLO", "LAO", "RAO", "LPO", "RPO"], "an oblique view"),
    **dict.fromkeys(["OBL", "OBLIQUE", "OBLICUA", "OBLICUO", "OBLIQUA"], "an oblique view"),
    **dict.fromkeys(["COSTAL", "COSTALES", "COSTILLAS"], "a rib view"),
    **dict.fromkeys(["LAT", "LLAT", "RLAT", "LATERAL", "LATERALE", "SWIMMERS"], "a lateral view"),
    **dict.fromkeys(["AXIAL", "CORONAL", "SAGITTAL"], "a cross-section"),
}
CHEST_WORDS = {"CHEST", "THORAX", "TORAX", "LUNG", "LUNGS", "CXR"}
# From PS3.16, Annex L. Ribs, the sternum and the heart are missing, as their images show the chest.
BODY_PARTS = {
    *("HEAD", "SKULL", "BRAIN", "FACE", "ORBIT", "SINUS", "JAW", "MANDIBLE", "MAXILLA", "TMJ"),
    *("NECK", "SPINE", "CSPINE", "TSPINE", "LSPINE", "SSPINE", "CTSPINE", "TLSPINE", "LSSPINE"),
    *("SACRUM", "COCCYX", "ABDOMEN", "ABDOMENPELVIS", "KUB", "PELVIS", "HIP", "SIJOINT", "BREAST"),
    *("SHOULDER", "CLAVICLE", "SCAPULA", "ARM", "HUMERUS", "ELBOW", "FOREARM", "RADIUSULNA"),
    *("WRIST", "HAND", "FINGER", "THUMB", "EXTREMITY", "LEG", "THIGH", "FEMUR", "KNEE", "PATELLA"),
    *("CALF", "TIBIA", "FIBULA", "TIBIAFIBULA", "ANKLE", "CALCANEUS", "FOOT", "TOE"),
}


def describe_non_frontal_view(code: str) -> str:
    """Return why a view code or table cell, such as "LL" or "Lateral", is not frontal, or ""."""
    words = split_words(code)
    if FRONTAL_WORDS.intersection(words):  # As in "PA and lateral".
        return ""
    descriptions = VIEW_WORDS | VIEW_CODES if len(words) == 1 else VIEW_WORDS
    return next((f"{view} ({word})" for word, view in descriptions.items() if word in words), "")


def describe_non_chest_part(name: str) -> str:
    """Return why a body part, such as "HAND" or "Knee joint", is not the chest, or ""."""
    words = split_words(name)
    if CHEST_WORDS.intersection(words):
        return ""
    return next((f"of the body part {word}" for word in words if word in BODY_PARTS), "")


def split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.upper())
