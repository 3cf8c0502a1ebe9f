"""`make release`: builds the wheel and the packaged chart."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import click

from dev.chart import CHART, WITH_IMAGE
from dev.tools import ROOT, tool

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def build_wheel(folder: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        # From a copy, because setuptools would ship deleted modules that an earlier build left in build/.
        leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
        source = shutil.copytree(ROOT, Path(scratch, "source"), ignore=leftovers)
        _run("build the wheel", sys.executable, "-m", "build", "--wheel", "--outdir", folder, source)
    return folder / f"gpuwarden-{VERSION}-py3-none-any.whl"


def package_chart(folder: Path, image: str = "") -> Path:
    """`image` becomes the default of `image.repository`."""
    with tempfile.TemporaryDirectory() as scratch:
        chart = shutil.copytree(CHART, Path(scratch, CHART.name))
        values = chart / "values.yaml"
        # As text, so that `helm show values` keeps the comments.
        default = f"  repository: {json.dumps(image)}"
        values.write_text(re.sub('(?m)^  repository: ""$', lambda _: default, values.read_text()))
        flags = [] if image else [WITH_IMAGE]
        _run("lint the chart", tool("helm"), "lint", "--strict", chart, *flags)
        # `lint` only mentions a template's `fail`.
        _run("render the chart", tool("helm"), "template", "gpuwarden", chart, *flags)
        _run("package the chart", tool("helm"), "package", chart, "--destination", folder)
    return folder / f"gpuwarden-{VERSION}.tgz"


def _run(purpose: str, *command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise click.ClickException(f"cannot {purpose}:\n{done.stdout}")


@click.command()
@click.option("--image", default="", metavar="REPOSITORY", help="The chart's default image, without a tag.")
@click.option("--tag", help="Fail unless this git tag is the version, after a v.")
def main(image: str, tag: str | None) -> None:
    """Build the wheel and the packaged chart into dist/, in place of what is there."""
    if tag is not None and tag != f"v{VERSION}":
        raise click.ClickException(f"the tag is {tag}, but the version in pyproject.toml needs v{VERSION}")
    _run("use the generated files", sys.executable, "-m", "dev.generate", "--check")
    dist = ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    for built in (package_chart(dist, image), build_wheel(dist)):
        click.echo(built.relative_to(ROOT))


if __name__ == "__main__":
    main()
