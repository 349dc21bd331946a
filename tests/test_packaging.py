import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).parents[1]


def test_wheel_works_outside_the_checkout(phantoms, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, ROOT], check=True, capture_output=True)
    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = (
        "import sys, xrayfuse; assert xrayfuse.__file__.startswith(sys.argv[2])\n"
        "xrayfuse.train(sys.argv[1], 'run', 'fast', size=48, preprocess={'lungs': 'crop'})"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    arguments = [sys.executable, "-c", script, phantoms, tmp_path / "site"]
    subprocess.run(arguments, check=True, cwd=tmp_path, env=environment)
    assert "<html" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
