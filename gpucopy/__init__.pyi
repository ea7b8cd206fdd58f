from .images.embedder import Embedder as Embedder
from .images.pipeline import embed as embed
from .search import knn as knn
from .stats.ct import ct_test as ct_test
