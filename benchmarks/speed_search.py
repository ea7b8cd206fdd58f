"""The sections of speed.py that time the search."""

import functools

import torch
from sklearn.neighbors import NearestNeighbors
from speed_inputs import installed
from timing import compare, timed

import gpucopy


def cdist_topk(queries, database, k):
    scores_at_once = 2**31 if queries.is_cuda else 2**26
    blocks = queries.split(max(1, scores_at_once // len(database) - 1))
    return torch.cat([torch.cdist(block, database).topk(k, largest=False).indices for block in blocks])


def faiss_gpu(resources, queries, database, k):
    """On the tensors where they lie. The import lets FAISS take them."""
    import faiss
    import faiss.contrib.torch_utils

    return faiss.knn_gpu(resources, queries, database, k)[1]


def peers_of_knn(queries, database, k):
    """Functions that return the neighbours' indices, by name."""
    peers = {"cdist + topk": lambda: cdist_topk(queries, database, k)}
    if queries.is_cuda and installed("flashlib"):
        import flashlib

        peers["flashlib"] = lambda: flashlib.flash_knn(queries, database, k)[1]
    if not queries.is_cuda:
        peers["scikit-learn"] = lambda: NearestNeighbors(n_neighbors=k).fit(database).kneighbors(queries)[1]
    if installed("faiss"):
        import faiss

        if not queries.is_cuda:
            peers["faiss"] = lambda: faiss.knn(queries.numpy(), database.numpy(), k)[1]
        elif faiss.get_num_gpus():
            peers["faiss"] = functools.partial(faiss_gpu, faiss.StandardGpuResources(), queries, database, k)
    return peers


def time_knn(inputs, results, sizes):
    for query_count, row_count, dimensions, k in sizes:
        kind, (database, queries) = inputs.features(dimensions, row_count, query_count)
        ours, found = timed(functools.partial(gpucopy.knn, queries, database, k), repeats=5)
        times, agreement = {}, {}
        for name, peer in peers_of_knn(queries, database, k).items():
            times[name], indices = timed(peer, repeats=5, budget=3)
            is_same = torch.as_tensor(indices).cpu() == found.indices.cpu()
            agreement[f"same as {name}"] = is_same.double().mean().item()
        teraflops = 2e-12 * query_count * row_count * dimensions / ours
        row = compare(ours, times, data=kind, teraflops=teraflops, **agreement)
        results.add(f"knn {query_count} x {row_count} x {dimensions}, k={k}", row)


def knn(inputs, results):
    sizes = [(10_000, 50_000, dimensions, k) for dimensions in (384, 1024) for k in (1, 10)]
    if inputs.device == "cuda":
        sizes.append((50_000, 1_280_000, 1024, 10))
    time_knn(inputs, results, sizes)


def knn_sizes(inputs, results):
    sizes = [(10, 100_000, 384, 10), (5000, 20_000, 16, 5), (2000, 20_000, 2048, 3), (2000, 50_000, 256, 100)]
    time_knn(inputs, results, sizes)
