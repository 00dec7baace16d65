"""A comparison gives medians, which one stray run does not move."""

from benchmarks.compare import summarise


def test_the_ratio_is_that_of_the_medians():
    tree = [{"runs_per_s": rate, "peak_pss_mib": 700} for rate in (90, 5, 100, 110, 120)]
    base = [{"runs_per_s": rate, "peak_pss_mib": None} for rate in (50, 900, 40, 60, 45)]
    summary = summarise(tree, base)
    assert summary["tree"]["runs_per_s"] == {"median": 100, "least": 5, "most": 120}
    assert summary["base"] == {"runs_per_s": {"median": 50, "least": 40, "most": 900}}
    assert summary["ratio"] == {"runs_per_s": 2}
