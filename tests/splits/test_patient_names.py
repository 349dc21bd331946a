import pytest

from xrayfuse.splits.patient_names import parse_patient_ids


@pytest.mark.parametrize(
    ("path", "patient"),
    [
        ("PNEUMONIA/person12_bacteria_47.jpeg", "kermany:person12-bacteria"),
        ("PNEUMONIA/person12_virus_35_1.jpeg", "kermany:person12-virus"),
        ("train_person12_virus_35 (1).png", "kermany:person12-virus"),
        ("IM-0115-0001.jpeg", "kermany:im-0115"),
        ("NORMAL/IM-0115-0001-0002.jpeg", "kermany:im-0115"),
        (r"C:\xrays\NORMAL2-IM-0115-0001.jpeg", "kermany:normal2-im-0115"),
        ("BACTERIA-1234567-0001.jpeg", "kermany:bacteria-1234567"),
        ("NORMAL-28501-0002.jpeg", "kermany:normal-28501"),
        ("images/00000013_005.png", "nih:00000013"),
        ("00030805_000.png", "nih:00030805"),
        ("train/patient00001/study1/view1_frontal.jpg", "chexpert:patient00001"),
        ("patient00001_study12_view2_lateral.jpg", "chexpert:patient00001"),
    ],
)
def test_public_naming_schemes_are_parsed(path: str, patient: str) -> None:
    assert parse_patient_ids([path]).tolist() == [patient]


@pytest.mark.parametrize(
    "path",
    [
        "COVID (12).png",
        "Normal-1234.png",
        "normal-2020-0001.png",
        "img_0001.png",
        "20200315_001.png",
        "01032020_001.png",
        "NORMAL-20200315-0001.png",
        "00000013_0051.png",
        "00000013_005/scan.png",
        "person12_bacteria_47/scan.png",
        "patient00001/scan.png",
        "IM-0001-0001.dcm",
        "IM-0001-0001.jpg",
    ],
)
def test_other_names_have_no_patient_id(path: str) -> None:
    assert parse_patient_ids([path]).tolist() == [""]


def test_empty_input_gives_string_array() -> None:
    assert parse_patient_ids([]).dtype.kind == "U"
