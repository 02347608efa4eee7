import pytest

from tests.running import last, prcn


@pytest.fixture(scope="session")
def picture_checkpoint(tmp_path_factory, pictures):
    run = tmp_path_factory.mktemp("colours")
    flags = "--data.size=16", "--data.batch_size=8", "--model.backbone.widths=[8,8,12]"
    prcn("fit", "--config=image_folder", f"--data.root={pictures}", *flags, f"--run_dir={run}")
    return last(run)
