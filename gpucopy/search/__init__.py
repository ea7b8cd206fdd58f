"""Exact nearest neighbours and ball tests, by filter and refine (Seidl and Kriegel 1998).

A filter proposes candidates in low precision, and provably misses none. They are then measured in float64.
Shapes are given for m queries, n database rows and d dimensions. docs/search.md has the proof.
"""

from gpucopy.search.backends import check_backend
from gpucopy.search.distances import pair_distances
from gpucopy.search.index import Index, Neighbours, knn, leave_out

__all__ = ["Index", "Neighbours", "check_backend", "knn", "leave_out", "pair_distances"]
