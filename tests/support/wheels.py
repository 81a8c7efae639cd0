"""Packages that pip can install without an index."""

import zipfile

# A build backend within the project, for an editable install that needs no other package.
BUILD_SYSTEM = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import os, zipfile
def build_editable(folder, *_, **__):
    with zipfile.ZipFile(os.path.join(folder, "acme-1-py3-none-any.whl"), "w") as wheel:
        wheel.writestr("acme.pth", os.path.abspath("src"))
        wheel.writestr("acme-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: acme\\nVersion: 1\\n")
        wheel.writestr("acme-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("acme-1.dist-info/RECORD", "")
    return "acme-1-py3-none-any.whl"
"""


def write_wheel(folder, code="", name="tiny", version="1.0", requires=()):
    folder.mkdir(parents=True, exist_ok=True)
    info, needs = f"{name}-{version}.dist-info", "".join(f"Requires-Dist: {one}\n" for one in requires)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", code or f"VERSION = {version!r}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


def write_locked_project(folder):
    """A src/ layout whose lock pins an old `tiny`, and a torch that would break any job that got it."""
    for version in ("1.0", "2.0"):
        write_wheel(folder / "wheels", version=version)
    write_wheel(folder / "wheels", "raise SystemExit('the wrong torch')", "torch", "2.0.0")
    (folder / "src/acme").mkdir(parents=True)
    (folder / "src/acme/__init__.py").write_text("import tiny")
    (folder / "backend.py").write_text(BACKEND)
    project = '[project]\nname = "acme"\nversion = "1"\ndependencies = ["tiny", "torch==2.0.0"]\n'
    (folder / "pyproject.toml").write_text(project + BUILD_SYSTEM)
    package = '[[package]]\nname = "{}"\nversion = "{}"\nsource = {{ {} }}\n'
    lock = "version = 1\n" + package.format("acme", "1", 'editable = "."')
    lock += 'dependencies = [{ name = "tiny" }, { name = "torch" }]\n'
    lock += "".join(package.format(*pin, 'registry = "wheels"') for pin in (("tiny", "1.0"), ("torch", "2.0.0")))
    (folder / "uv.lock").write_text(lock)
