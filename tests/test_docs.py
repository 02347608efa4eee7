"""The docs' examples run, and their links lead somewhere."""

import re
import shlex
import shutil

import pytest

from scripts import update_docs
from tests.fixtures import ROOT
from tests.running import prcn

each_page = pytest.mark.parametrize("page", update_docs.PAGES, ids=lambda path: path.stem)


def code_blocks(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.DOTALL
    )


def run_python(page):
    names = {}
    for block in code_blocks(page, "python"):
        exec(block, names)
    return names


def test_python_examples():
    assert run_python(ROOT / "README.md")["features"].shape == (8, 32, 28, 28)
    assert run_python(ROOT / "docs" / "layer.md")["resnet"].conversion_report.replaced


def test_the_own_data_page_from_top_to_bottom(tmp_path, pictures, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pictures, "photos")
    shutil.copytree(pictures / "green", "new")
    shutil.copy("new/0.png", "new/one.jpg")
    page = ROOT / "docs" / "own-data.md"
    for line in "".join(code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        _python, _script, command, *flags = shlex.split(line, comments=True)
        brief = {"fit": ["--trainer.max_epochs=1", "--data.size=32"], "inspect": ["--units=1"]}
        prcn(command, *flags, *brief.get(command, []))
    names = run_python(page)
    assert names["label"] in names["model"].classes
    assert {"labels.csv", "model.onnx", "inspection"} <= {path.name for path in tmp_path.iterdir()}


@each_page
def test_links(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
