"""Requirements are refused only if pip is sure to fail, and warned of if it may."""

import pytest

from tests.support.jobs import mistakes, submission_of, write_files, write_job

FILES = {
    ".gitignore": "wheels/\nprivate/",
    "pyproject.toml": "[project]",
    "poetry.lock": "",
    "setup.cfg": "",
    "deps/base.txt": "numpy\n-r ../r.txt",
    "deps/broken.txt": "-c pins.txt",
    "deps/gpu.txt": "--extra-index-url https://example.com/cu121\na",
    "deps/vision.txt": "OpenCV_Python>=4",
    "private/setup.py": "",
    "vendor/a-1-py3-none-any.whl": "",
    "wheels/b-1-py3-none-any.whl": "",
}


def job_with(folder, requirements):
    write_files(folder / "src", {**FILES, "r.txt": requirements})
    return write_job(folder, "requirements: r.txt")


@pytest.mark.parametrize(("name", "fix"), [("setup.cfg", "the line `-e .`"), ("./poetry.lock", "run `poetry export")])
def test_another_tools_file_is_refused_with_the_next_step(tmp_path, name, fix):
    [line] = mistakes(job_with(tmp_path, ""), f"requirements={name}")
    assert f"{name} is not a pip requirements file; " in line and fix in line


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-r dev.txt", "r.txt has `-r dev.txt`, but there is no file src/dev.txt"),
        ("--requirement=deps/broken.txt", "deps/broken.txt has `-c pins.txt`, but there is no file src/deps/pins.txt"),
        ("-r ../shared.txt", "../shared.txt is outside source"),
        ("-e ../library", "../library is outside source"),
        ("-e deps", "there is no pyproject.toml or setup.py in src/deps"),
        ("./private[gpu]", "private/setup.py is ignored"),
        ("b @ file:wheels/b-1-py3-none-any.whl", "add !wheels/ to .orchestratorignore"),
        ("numpy=1.26.4=py311_0", "conda's syntax"),
    ],
)
def test_a_line_that_pip_cannot_follow_on_the_node(tmp_path, line, expected):
    [mistake] = mistakes(job_with(tmp_path, line))
    assert expected in mistake


@pytest.mark.parametrize(
    "line",
    [
        "-e .[train]",
        "-e file:.#egg=parts",
        "-r deps/base.txt --no-binary a",
        "-e . -C mode=strict",
        "--index-url=https://example.com/simple\n--only-binary=:all:",
        "-r https://example.com/r.txt",
        "-r ${EXTRA}/r.txt",
        "private",
        "numpy == 2.* ; platform_release != '5/a'",
        "numpy===2 --hash=sha256:00",
        "./vendor/a-1-py3-none-any.whl --hash=sha256:00",
        "-f vendor\n-f nowhere\n--extra-index-url https://example.com/simple",
        "-e git+https://example.com/a.git#egg=a\nb @ https://example.com/b.zip\nhttps://example.com/c.whl",
        "/opt/ml/input/data/wheels/a.whl\n../input/data/wheels/b.whl",
        "opencv-python-headless\nultralytics-opencv-headless==8.4.190",
    ],
)
def test_a_good_line_passes_without_warnings(tmp_path, line):
    assert submission_of(job_with(tmp_path, line)).warnings == []


@pytest.mark.parametrize(
    ("line", "overrides", "expected"),
    [
        ("./mac.whl ; sys_platform == 'darwin'", [], "there is no file"),
        ("six @ file:///croot/six_1/work", [], "names /croot/six_1/work, which is a path of this machine"),
        ("-e /workspace/library\n-e ../../library\nb @ file://localhost/opt/b.whl", ["image=mine:1"], None),
        ("--no-index\n-f vendor\n-r deps/gpu.txt", ["network_isolation=true"], None),
        ("--no-index\n-f wheels\nb", [], "wheels/b-1-py3-none-any.whl is ignored"),
        ("", ["requirements=setup.cfg", "image=mine:1"], "not a pip requirements file"),
        ("ultralytics==8.3", [], "libGL, which AWS's image lacks; use ultralytics-opencv-headless"),
        ("-r deps/vision.txt", ["image.base=default"], "use opencv-python-headless"),
        ("opencv-python", ["image=mine:1"], None),
        ("opencv-python", ["prepare=dnf install -y mesa-libGL"], None),
        ("einops", ["vpc=true"], "the stack's VPC has no internet"),
        ("einops", ["vpc={subnets: subnet-1, security_groups: sg-1}"], "NAT gateway"),
        ("einops", ["vpc=true", "image.base=default"], None),
        ("einops", ["vpc=true", "secrets.PIP_INDEX_URL=ssm:/index"], None),
        ("--index-url https://example.com/simple\neinops", ["vpc=true"], None),
        ("--no-index\n-f vendor\na", ["vpc=true"], None),
    ],
)
def test_what_may_work_is_never_refused(tmp_path, line, overrides, expected):
    warnings = submission_of(job_with(tmp_path, line), *overrides).warnings
    assert [expected in warning for warning in warnings] == [True] * bool(expected)
