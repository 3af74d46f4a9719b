import pandas as pd

from bmdp_fast.cli import main


def test_all_six_panels_are_drawn(tmp_path):
    assert main(["reproduce", "--repeats", "1", "-o", str(tmp_path)]) == 0
    table = pd.read_csv(tmp_path / "errors.csv")
    assert table.groupby("panel").size().sort_values().tolist() == [27, 27, 30, 30, 30, 30]
    means = table.groupby("method").error.mean()
    assert means.genie <= means.default < means.paper
    assert (tmp_path / "figures.png").read_bytes().startswith(b"\x89PNG")
