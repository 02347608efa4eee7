import pytest
from matplotlib.figure import Figure


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "runs").mkdir()
    return tmp_path / "runs"


@pytest.fixture
def drawings(monkeypatch):
    """The figures that were saved as PDF, by name."""
    saved = {}
    save = Figure.savefig

    def record(drawing, path, **options):
        if path.suffix == ".pdf":
            saved[path.stem] = drawing
        save(drawing, path, **options)

    monkeypatch.setattr(Figure, "savefig", record)
    return saved
