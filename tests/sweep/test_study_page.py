"""docs/study.md, from top to bottom, on miniature data."""

import re
import shlex

from tests.fixtures import ROOT, write_mnist
from tests.running import prcn, read_csv
from tests.test_docs import code_blocks

PAGE = ROOT / "docs" / "study.md"
BRIEF = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=1", "--seed_everything=0"]


def test_the_page_leads_to_the_files_that_it_names(tmp_path, in_process, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mnist(tmp_path / "data", train=1100)
    for block in code_blocks(PAGE, "yaml"):
        (tmp_path / block.splitlines()[0].removeprefix("# ")).write_text(block)
    for line in "".join(code_blocks(PAGE, "sh")).replace("\\\n", "").splitlines():
        _python, _script, command, *flags = shlex.split(line)
        if command == "sweep":
            flags += BRIEF
        if "tune.yaml" in flags:
            flags.append("--run_cap=2")
        if "--launcher=slurm" in flags:
            flags.append("--dry_run")
        prcn(command, *flags)

    assert len(read_csv(tmp_path / "runs" / "tune" / "summary.csv")) == 2
    named = re.findall(r"^\| `(.+?)` \|", PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    assert len(named) == 5 and all((tmp_path / "report" / name).exists() for name in named)
    rows = read_csv(tmp_path / "report" / named[1])
    networks = "ConvNet", "Maxout", "Separable", "PRC-NPTN"
    assert [row["model"] for row in rows] == [f"{name} (tuned), rotation=30" for name in networks]
    assert rows[0]["baseline"] == rows[0]["model"]
