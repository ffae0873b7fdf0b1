"""What PySODMetrics gives, under camotta's names."""

import warnings

import py_sod_metrics as sod


def pysodmetrics(pairs):
    """The means, and the precision, recall, F and E curves by rising threshold."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This class will be removed")
        measures = sod.Smeasure(), sod.Emeasure(), sod.WeightedFmeasure(), sod.MAE(), sod.Fmeasure()
    results = {}
    for measure in measures:
        for prediction, truth in pairs:
            measure.step(prediction, truth)
        results |= measure.get_results()
    f, e = results["fm"], results["em"]
    means = {"s_measure": results["sm"], "weighted_f": results["wfm"], "mae": results["mae"]}
    means |= {"mean_f": f["curve"].mean(), "max_f": f["curve"].max(), "adaptive_f": f["adp"]}
    means |= {"e_measure": e["curve"].mean(), "max_e": e["curve"].max(), "adaptive_e": e["adp"]}
    curves = results["pr"]["p"], results["pr"]["r"], f["curve"], e["curve"]
    return means, [curve[::-1] for curve in curves]
