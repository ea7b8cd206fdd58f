"""The section of speed.py that times the statistics, beside scikit-learn, torch-fidelity and prdc."""

import contextlib
import io

import numpy as np
from scipy.stats import mannwhitneyu
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from speed_inputs import installed
from timing import compare, timed

import gpucopy
from gpucopy.stats.ct import CTReference


def plain_ct(generated, train, heldout):
    """C_T as Meehan et al. 2020 compute it: the Mann-Whitney z of each cell, weighted by its held-out share."""
    pca = PCA(64).fit(train)
    generated, train, heldout = map(pca.transform, (generated, train, heldout))
    cells = KMeans(3, n_init=10, random_state=0).fit(train)
    total = 0
    for cell in range(3):
        search = NearestNeighbors(n_neighbors=1).fit(train[cells.labels_ == cell])
        sample_distances = search.kneighbors(generated[cells.predict(generated) == cell])[0][:, 0]
        heldout_distances = search.kneighbors(heldout[cells.predict(heldout) == cell])[0][:, 0]
        m, n = len(sample_distances), len(heldout_distances)
        u = mannwhitneyu(sample_distances, heldout_distances).statistic
        z = (u - m * n / 2) / np.sqrt(m * n * (m + n + 1) / 12)
        total += z * n / len(heldout)
    return float(total)


def statistics(inputs, results):
    from torch_fidelity import metric_fid, metric_kid, metric_prc

    kind, (train, heldout, generated) = inputs.features(1024, 50_000, 10_000, 10_000)
    host = [part.cpu() for part in (generated, train, heldout)]
    peer, theirs = timed(lambda: plain_ct(*(part.numpy() for part in host)))
    ours, result = timed(lambda: gpucopy.ct_test(generated, train=train, heldout=heldout))
    results.add("C_T", compare(ours, {"scikit-learn": peer}, data=kind, value=result.statistic, theirs=theirs))
    reference = CTReference(train, heldout, 3, 64, 0, "auto", train.device)
    results.add("C_T, real side prepared", compare(timed(lambda: reference.test(generated))[0], {"scikit-learn": peer}))

    def fidelity_fid():
        moments = (metric_fid.fid_features_to_statistics(part) for part in host[:2])
        return metric_fid.fid_statistics_to_metric(*moments, verbose=False)

    contests = {
        "Fréchet distance": (lambda: gpucopy.frechet_distance(generated, real=train), fidelity_fid),
        "precision and recall": (
            lambda: gpucopy.precision_recall(generated, real=heldout),
            lambda: metric_prc.prc_features_to_metric(generated, heldout, verbose=False),
        ),
        "KID": (
            lambda: gpucopy.kernel_distance(generated, real=heldout),
            lambda: metric_kid.kid_features_to_metric(host[0], host[2], verbose=False),
        ),
    }
    for name, (our_way, their_way) in contests.items():
        seconds, peer_seconds = timed(our_way)[0], timed(their_way)[0]
        results.add(name, compare(seconds, {"torch-fidelity": peer_seconds}))
        if name != "KID":
            ours, peer = ours + seconds, peer + peer_seconds
    results.add("C_T, Fréchet distance, precision and recall", compare(ours, {"peers": peer}))
    if installed("prdc"):
        import prdc

        with contextlib.redirect_stdout(io.StringIO()):
            peer = timed(lambda: prdc.compute_prdc(host[2].numpy(), host[0].numpy(), 3))[0]
        results.add(
            "density and coverage too", compare(results.rows["precision and recall"]["gpucopy"], {"prdc": peer})
        )
