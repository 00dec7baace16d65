"""`make chaos` in small: every kind of fault and of poison, once."""

import pytest
from chaos.agents import POISONS
from chaos.cluster import Cluster
from chaos.run import run_seed


@pytest.mark.outage
def test_the_promises_hold_through_every_kind_of_fault(tmp_path):
    with Cluster(tmp_path / "cluster") as cluster:
        report = run_seed(cluster, tmp_path, seed=0, count=3000, seconds=15, brief=True)
    assert report["violations"] == {}, f"The logs are in {tmp_path}"
    assert len(report["by_kind"]) == 15
    assert report["bystanders"]["strikes"].keys() == POISONS.keys()
    assert 0 < report["under_new_names"] < report["events"]
    assert all(each["runs_open"] for each in report["recoveries"].values())
    assert report["together_runs"] > report["together_events"] > 0
    assert report["results"].keys() == {"completed", "failed", "cancelled"}
