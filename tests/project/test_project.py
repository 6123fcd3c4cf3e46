"""The project installs whole, and its generated parts are current."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.support import cause_docs, diagnostic_docs, table_docs
from tests.support.environment import ROOT, SAMPLES, exhaustive, peer

SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def sources(pattern):
    """Map each matching file to its dotted name."""
    return {
        str(path.relative_to(ROOT)): ".".join([package, *path.relative_to(ROOT / folder).parts])
        for package, folder in SETUPTOOLS["package-dir"].items()
        for path in (ROOT / folder).rglob(pattern)
    }


def test_every_package_and_kernel_is_declared():
    packages = {name.removesuffix(".__init__.py") for name in sources("__init__.py").values()}
    assert set(SETUPTOOLS["packages"]) == packages
    kernels = {
        module["sources"][0]: f"{module['name']}.pyx" for module in SETUPTOOLS["ext-modules"]
    }
    del kernels["tracekit/_kernel_support.c"]
    assert kernels == sources("*.pyx")
    assert all((ROOT / path).with_suffix(".pyi").exists() for path in kernels)


@pytest.mark.parametrize(
    ("page", "source"),
    [("tables", table_docs), ("diagnostics", diagnostic_docs), ("causes", cause_docs)],
)
def test_the_generated_pages_are_current(page, source):
    assert (ROOT / f"docs/{page}.md").read_text() == source.render(), "run `make docs`"


@pytest.mark.parametrize("kernels", ["reused", *exhaustive(["compiled"])])
def test_a_wheel_built_from_a_git_url_converts_the_sample(kernels, tmp_path):
    """`make install` has just compiled the kernels, so only a release needs that done again."""

    def run(*command, cwd=tmp_path, **environment):
        subprocess.run(command, check=True, cwd=cwd, env=os.environ | environment)

    repository, target = tmp_path / "repository", tmp_path / "site-packages"
    leftovers = shutil.ignore_patterns(
        ".*", "*.so", "*.c", "*.egg-info", "__pycache__", "build", "tests"
    )
    shutil.copytree(ROOT, repository, symlinks=True, ignore=leftovers)
    if kernels == "reused":
        project = repository / "pyproject.toml"
        project.write_text(re.sub(r"(?ms)^ext-modules = \[.*?^\]", "", project.read_text()))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "Copy")):
        run(peer("git"), *step, cwd=repository)

    pip = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
    url = f"git+{repository.as_uri()}"
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", url, CFLAGS="-O0")
    run(*pip, "install", "--no-deps", "--no-compile", "--target", target, *tmp_path.glob("*.whl"))
    assert {path.name.split("-")[0] for path in target.iterdir()} == {"tracekit", "bin"}
    if kernels == "reused":
        for path, name in sources("*.so").items():
            folder = name.removesuffix(Path(path).name).replace(".", "/")
            shutil.copy(ROOT / path, target / folder)

    # Without `site`, the editable install is out of sight, and only its dependencies remain.
    search_path = os.pathsep.join([str(target), sysconfig.get_path("purelib")])
    convert = (target / "bin/tracekit", "convert", SAMPLES, "-o", "sample.pftrace")
    run(sys.executable, "-S", *convert, PYTHONPATH=search_path)
    assert (tmp_path / "sample.pftrace").stat().st_size > 100_000
