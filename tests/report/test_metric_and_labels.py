"""`--metric`, `--x`, `--name`, the labels, and the learning curves."""

import pytest
import yaml

from tests.report.helpers import amend, lines_of, prc, report, write_run
from tests.running import read_csv, refused


def labels(rows):
    return [row[0] for row in rows if len(row) > 3 and row[1].isdigit()]


def configure(folder, **changes):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    (folder / "config.yaml").write_text(yaml.safe_dump(config | changes))
    return folder


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ([], "90.00"),
        (["--metric=t/mae"], "0.01200"),
        (["--metric=t/mae", "--metric_mode=max"], "0.05000"),
    ],
)
def test_the_best_of_the_metric_is_bold(tmp_path, runs, flags, best):
    amend(write_run(runs, 0.9, 0), **{"t/mae": 0.05})
    amend(write_run(runs, 0.8, 0, prc()), **{"t/mae": 0.012})
    report(runs, tmp_path, *flags)
    files = {"report.md": "**", "report.html": "<strong>", "tables/mnist.tex": r"\textbf{"}
    for name, mark in files.items():
        assert mark + best in (text := (tmp_path / name).read_text())
        assert text.count(f"{mark}0") + text.count(f"{mark}9") + text.count(f"{mark}8") == 1


def test_a_metric_or_setting_that_is_not_there_is_refused(tmp_path, runs, capsys):
    write_run(runs, 0.9, 0)
    write_run(runs, 0.9, 0, lr=0.2)
    assert "test_accuracy" in refused(capsys, "report", runs, "--metric=iou")
    assert "model.lr" in refused(capsys, "report", runs, "--x=lr")


def test_a_label_has_only_what_differs(tmp_path, runs):
    for G in 4, 8:
        write_run(runs, 0.9, 0, prc(G, CMP=2, width=9))
    write_run(runs, 0.9, 0, prc(dropout=0.0))  # an argument that a user has added
    write_run(runs, 0.9, 0, {"class_path": "my.long.module.Net", "depth": 3})
    assert labels(report(runs, tmp_path)) == [
        "PRC-NPTN (12, 3)",
        "MNISTPRC(CMP=2, G=4, width=9)",
        "MNISTPRC(CMP=2, G=8, width=9)",
        "Net",
    ]


def test_short_labels_never_coincide(tmp_path, runs):
    for module in "a", "b":
        write_run(runs, 0.9, 0, {"class_path": f"{module}.Net"})
    assert labels(report(runs, tmp_path)) == ["Net, backbone=a.Net", "Net, backbone=b.Net"]


def test_a_name_is_the_label(tmp_path, runs):
    configure(write_run(runs, 0.9, 0, prc(4)), name="mine")
    for lr in 0.1, 0.2:
        configure(write_run(runs, 0.9, 0, prc(8), lr), name="soft")
    assert labels(report(runs, tmp_path)) == ["mine", "soft, lr=0.1", "soft, lr=0.2"]
    assert labels(report(tmp_path / "runs.jsonl", tmp_path / "again"))[0] == "mine"


def test_what_changes_the_training_data_alone_shares_a_table(tmp_path, runs):
    def mixup(alpha):
        return [{"class_path": "v2.MixUp", "init_args": {"alpha": alpha, "num_classes": 10}}]

    for data in {}, {"augment": mixup(0.2)}, {"augment": mixup(1)}, {"redraw": False}:
        write_run(runs, 0.9, 0, **data)
    rows = report(runs, tmp_path)
    assert [row for row in rows if row[0].startswith("##")] == [["## MNIST"]]
    assert [label.partition(", ")[2] for label in labels(rows)] == [
        "",
        "augment=[MixUp], MixUp.alpha=0.2",
        "augment=[MixUp], MixUp.alpha=1",
        "redraw=False",
    ]


def test_the_baseline_has_trained_on_as_many_images(tmp_path, runs):
    for size, accuracy in (100, 0.6), (1000, 0.8):
        write_run(runs, accuracy, 0, train_size=size)
        write_run(runs, accuracy + 0.01, 0, prc(), train_size=size)
    report(runs, tmp_path)
    differences = [row["difference"] for row in read_csv(tmp_path / "tables" / "mnist.csv")]
    assert differences == ["", "", "1.0", "1.0"]


def test_a_part_of_the_test_set_and_counts_that_do_not_apply(tmp_path, runs):
    amend(write_run(runs, 0.9, 0), test_metrics=[], share_of_test_set=0.25, filters=0)
    rows = report(runs, tmp_path)
    assert ["## MNIST, part of the test set"] in rows
    assert any(row[-1] == "25% of the test batches" for row in rows)
    assert not any("filters" in row for row in rows)


def test_the_metric_against_any_setting(tmp_path, runs, drawings):
    for G, accuracy in (2, 0.7), (3, 0.8), (8, 0.9):
        write_run(runs, accuracy, 0, prc(G))
    write_run(runs, 0.75, 0)
    report(runs, tmp_path, "--x=model.backbone.G")
    drawing = drawings["accuracy-by-g-1"]
    assert lines_of(drawing) == {"MNISTPRC": [(2, 70), (3, 80), (8, 90)]}
    (level,) = [line for line in drawing.axes[0].lines if line.get_label() == "ConvNet (36)"]
    assert list(level.get_ydata()) == [75, 75]


def test_learning_curves(tmp_path, runs, drawings):
    for seed in 0, 1:
        rows = f"epoch,train_loss,val_accuracy\n0,{2 + seed},0.5\n1,1,0.{7 + 2 * seed}\n"
        (write_run(runs, 0.9, seed) / "metrics.csv").write_text(rows)
    report(runs, tmp_path)
    curves = [axes.lines[0].get_xydata().tolist() for axes in drawings["learning-curves-1"].axes]
    assert curves == [[[1, 2.5], [2, 1]], [[1, 50], [2, 80]]]
    assert "history" not in (tmp_path / "runs.jsonl").read_text()
