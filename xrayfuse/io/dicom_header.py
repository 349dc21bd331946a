"""Reads patient attributes and the image type from a DICOM header."""

import math
import re
from datetime import date

from pydicom import Dataset, uid
from pydicom.errors import BytesLengthException

from xrayfuse.io import views
from xrayfuse.matching import MAX_AGE, parse_number

RADIOGRAPHY_MODALITIES = {"CR", "DX", "RG"}
OTHER_MODALITIES = {
    *("CT", "MR", "US", "IVUS", "NM", "PT", "MG", "XA", "RF", "IO", "PX", "BMD", "ES", "GM", "SM"),
    *("XC", "OP", "OPT", "OCT", "IVOCT", "ECG", "SEG", "RTIMAGE", "RTDOSE"),
    *("SR", "PR", "KO", "DOC"),
}
# Maps a substring of the SOP class name to a modality.
CLASS_MODALITIES = {
    "CT Image": "CT",
    "MR Image": "MR",
    "Ultrasound": "US",
    "Nuclear Medicine": "NM",
    "Positron Emission": "PT",
    "PET Image": "PT",
    "Mammography": "MG",
    "Breast": "MG",
    "Angiographic": "XA",
    "Radiofluoroscopic": "RF",
    "Intra-Oral": "IO",
    "Endoscopic": "ES",
    "Microscop": "SM",
    "Photograph": "XC",
    "Segmentation": "SEG",
    "RT Image": "RTIMAGE",
    "RT Dose": "RTDOSE",
}
# Maps a modality to a substring of the SOP class name, and a description.
NON_IMAGES = {
    "KO": ("Key Object", "key object selection"),
    "SR": ("SR Storage", "structured report"),
    "PR": ("Presentation State", "presentation state"),
    "DOC": ("Encapsulated", "encapsulated document"),
    "ECG": ("Waveform", "waveform"),
}
# SNOMED's codes for lateral views (CID 4010), since their meanings may be in any language.
LATERAL_CODES = {"399067008", "399173006", "399198007", "R-102CD", "R-10236", "R-10232"}
# A description with any other word, such as "2 views" or "and", is too vague to act on.
DESCRIPTION_WORDS = {
    *("XR", "CR", "DX", "L", "R", "LT", "RT", "LEFT", "RIGHT", "LL", "RL", "VIEW", "PORT"),
    *("PORTABLE", "ERECT", "UPRIGHT", "STANDING", "SITTING", "SUPINE", "CERVICAL", "LUMBAR"),
    *views.FRONTAL_WORDS,
    *views.VIEW_WORDS,
    *views.CHEST_WORDS,
    *views.BODY_PARTS,
}


def get_text(dataset: Dataset, keyword: str) -> str:
    return str(dataset.get(keyword) or "").strip()


def get_age(dataset: Dataset) -> float:
    """Return years from PatientAge, or else from the birth and study dates, or else NaN."""
    # Zero is more often a placeholder than a newborn.
    if 0 < (years := parse_number(get_text(dataset, "PatientAge"))) <= MAX_AGE:
        return years
    try:
        birth_date = date.fromisoformat(get_text(dataset, "PatientBirthDate"))
        years = (date.fromisoformat(get_text(dataset, "StudyDate")) - birth_date).days / 365.25
    except ValueError:
        return math.nan
    return years if 0 < years <= MAX_AGE else math.nan


def get_sex(dataset: Dataset) -> str:
    sex = get_text(dataset, "PatientSex").upper()
    return sex[0] if sex in ("F", "M", "FEMALE", "MALE") else ""


def describe_non_image(dataset: Dataset) -> str:
    """Describe a file without pixels, such as "structured report". "" for an image class."""
    name = _get_sop_class_name(dataset)
    if "Media Storage Directory" in name or "DirectoryRecordSequence" in dataset:
        return "directory"
    for words, kind in NON_IMAGES.values():
        if words in name:
            return kind
    if (modality := get_text(dataset, "Modality").upper()) in NON_IMAGES:
        return NON_IMAGES[modality][1]
    if "Storage" in name and "Image Storage" not in name:
        return f"object ({name.split(' Storage')[0]})"
    return ""


def get_non_radiographic_modality(dataset: Dataset) -> str:
    """Return the modality code if it is certainly not radiography, or else ""."""
    modality, name = get_text(dataset, "Modality").upper(), _get_sop_class_name(dataset)
    if modality in OTHER_MODALITIES:
        return modality
    if modality in RADIOGRAPHY_MODALITIES:
        return ""
    return next((code for words, code in CLASS_MODALITIES.items() if words in name), "")


def describe_non_frontal(dataset: Dataset) -> str:
    """Return why the image is not a frontal chest radiograph, or "".

    The reason completes the sentence "DICOM says that it is …".
    """
    if modality := get_non_radiographic_modality(dataset):
        return f"of modality {modality}"
    return (
        _describe_other_body_part(dataset)
        or _describe_other_view(dataset)
        or _describe_raw_data(dataset)
    )


def _describe_raw_data(dataset: Dataset) -> str:
    """Detector data "for processing" lack the contrast that a model learns from."""
    intent = views.split_words(
        f"{get_text(dataset, 'PresentationIntentType')} {_get_sop_class_name(dataset)}"
    )
    return "raw detector data (FOR PROCESSING)" if "PROCESSING" in intent else ""


def _describe_other_body_part(dataset: Dataset) -> str:
    names = [get_text(dataset, "BodyPartExamined")]
    names += [
        get_text(code, "CodeMeaning") for code in _get_code_items(dataset, "AnatomicRegionSequence")
    ]
    combined_text = " ".join([*names, get_text(dataset, "SeriesDescription")])
    if views.CHEST_WORDS.intersection(views.split_words(combined_text)):
        return ""
    return views.describe_non_chest_part(" ".join([*names, _get_recognized_description(dataset)]))


def _describe_other_view(dataset: Dataset) -> str:
    names = [get_text(dataset, "ViewPosition")]
    for code in _get_code_items(dataset, "ViewCodeSequence"):
        is_lateral = get_text(code, "CodeValue") in LATERAL_CODES
        names.append("LATERAL" if is_lateral else get_text(code, "CodeMeaning"))
    for name in names:
        if views.FRONTAL_WORDS.intersection(views.split_words(name)):
            return ""
        if reason := views.describe_non_frontal_view(name):
            return reason
    # The directions of the rows and the columns, each with its main one first.
    directions = {word[0] for word in views.split_words(get_text(dataset, "PatientOrientation"))}
    if directions & {"A", "P"} and directions & {"H", "F"}:
        return "a lateral view (by its patient orientation)"
    return views.describe_non_frontal_view(_get_recognized_description(dataset))


def _get_recognized_description(dataset: Dataset) -> str:
    """Return SeriesDescription if all its words are in `DESCRIPTION_WORDS`, or else ""."""
    words = views.split_words(get_text(dataset, "SeriesDescription"))
    if words and re.fullmatch(r"[WTX]\d*", words[0]):  # Siemens's wall stand, table or free plate.
        del words[0]
    if words in (["L"], ["R"]) or not DESCRIPTION_WORDS.issuperset(words):
        return ""
    return " ".join(words)


def _get_code_items(dataset: Dataset, keyword: str) -> list[Dataset]:
    try:
        return [code for code in dataset.get(keyword) or () if isinstance(code, Dataset)]
    except (OSError, TypeError, BytesLengthException):  # A sequence is parsed on its first use.
        return []


def _get_sop_class_name(dataset: Dataset) -> str:
    """Return the SOP class's name in the DICOM standard, or ""."""
    fallback = get_text(dataset.file_meta, "MediaStorageSOPClassUID")
    sop_class = uid.UID(get_text(dataset, "SOPClassUID") or fallback)
    return sop_class.name if sop_class.type == "SOP Class" else ""
