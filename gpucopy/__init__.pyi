from .backbones.embedder import Embedder as Embedder
from .callback import MemorizationCallback as MemorizationCallback
from .copies.detector import copy_rate as copy_rate
from .embedding.pipeline import embed as embed
from .errors import GpucopyError as GpucopyError
from .evaluation.reference import Reference as Reference
from .evaluation.reference import evaluate as evaluate
from .evaluation.reference import find_duplicates as find_duplicates
from .metric import MemorizationMetric as MemorizationMetric
from .report.result import Report as Report
from .search import knn as knn
from .settings import Settings as Settings
from .stats.balls import data_copy_detect as data_copy_detect
from .stats.ct import ct_test as ct_test
from .stats.quality import feature_likelihood_divergence as feature_likelihood_divergence
from .stats.quality import frechet_distance as frechet_distance
from .stats.quality import inception_score as inception_score
from .stats.quality import kernel_distance as kernel_distance
from .stats.quality import precision_recall as precision_recall

__version__: str
