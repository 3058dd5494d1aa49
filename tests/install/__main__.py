"""Installs finegrad in each way, in a new environment outside the checkout, and tries it there."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
TORCH_VERSIONS = ["2.13.0", "2.14.1"]
WAYS = ["wheel", "sdist", "git"]


class Environment:
    def __init__(self, interpreter, folder):
        self.folder = folder
        subprocess.run([interpreter, "-m", "venv", folder / "venv"], check=True)
        readme = (ROOT / "README.md").read_text()
        (folder / "example.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
        shutil.copy(Path(__file__).with_name("inspect_installed.py"), folder)
        shutil.copytree(ROOT / "tests/python/conformance", folder / "conformance")

    def run(self, program, *arguments):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.folder / "venv/bin" / program, *arguments]
        subprocess.run(command, cwd=self.folder, env=variables, check=True)

    def install(self, *requirements):
        self.run("pip", "install", "--quiet", "--no-compile", "pytest", *requirements)

    def check(self, *options):
        self.run("python", "inspect_installed.py", *options)
        self.run("python", "example.py")
        self.run("finegrad", "--help")
        self.run("pytest", "--quiet", "conformance")


def built(pattern):
    (path,) = (ROOT / "dist").glob(pattern)
    return path


def check_way(way, options, folder):
    if way == "wheel":
        environment = Environment(sys.executable, folder)
        for version in TORCH_VERSIONS:
            environment.install(built("*.whl"), f"torch=={version}")
            environment.check("--self-contained")
    else:
        environment = Environment(options.oldest if way == "sdist" else options.newest, folder)
        environment.install(built("*.tar.gz") if way == "sdist" else f"git+{ROOT.as_uri()}")
        environment.check()


def main():
    parser = argparse.ArgumentParser("python -m tests.install", description=__doc__)
    parser.add_argument("--oldest", required=True, help="the Python that installs the sdist")
    parser.add_argument("--newest", required=True, help="the Python that installs from git")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    options = parser.parse_args()
    for way, python in ("sdist", options.oldest), ("git", options.newest):
        if way in options.ways and not shutil.which(python):
            parser.error(
                f"cannot find {python}; set OLDEST_PYTHON and NEWEST_PYTHON to their paths"
            )
    for way in options.ways:
        print(f"== Installing from {way}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            check_way(way, options, Path(folder))
    print("Every install works:", ", ".join(options.ways))


if __name__ == "__main__":
    main()
