import re
from html import unescape

import pytest


@pytest.fixture
def read_report_text():
    def read_text(directory):
        body = (directory / "report.html").read_text(encoding="utf-8").partition("<body>")[2]
        return " ".join(unescape(re.sub(r"<[^>]+>", " ", body.replace("<wbr>", ""))).split())

    return read_text
