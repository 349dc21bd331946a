"""Install every requirement at its lower bound in pyproject.toml, and run the tests there.

    python scripts/check_lower_bounds.py /tmp/lower-bounds [PYTEST ARGUMENTS]

Run it with the oldest supported Python. Only wheels are installed, so a lower bound without a wheel
for that Python fails, as does one that conflicts with another requirement.
"""

import argparse
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]


def read_pinned_requirements() -> list[str]:
    """Return the dependencies and all extras, with each `>=` replaced by `==`."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    return [
        requirement.replace(">=", "==", 1)
        for group in groups
        for requirement in group
        if not requirement.startswith(project["name"])
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="the virtual environment to create or reuse")
    arguments, pytest_arguments = parser.parse_known_args()
    venv.create(arguments.environment, with_pip=True, symlinks=True)
    python = arguments.environment.resolve() / "bin/python"
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary", ":all:"]
    subprocess.run([*install, *read_pinned_requirements(), "--editable", REPOSITORY], check=True)
    return subprocess.run([python, "-m", "pytest", *pytest_arguments], cwd=REPOSITORY).returncode


if __name__ == "__main__":
    sys.exit(main())
