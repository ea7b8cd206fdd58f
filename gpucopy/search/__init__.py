"""Exact nearest neighbours and ball tests: screens propose candidates, and `Index` decides."""

from gpucopy.search.backends import check_backend
from gpucopy.search.index import Index, Neighbours, knn
from gpucopy.search.measure import pair_distances

__all__ = ["Index", "Neighbours", "check_backend", "knn", "pair_distances"]
