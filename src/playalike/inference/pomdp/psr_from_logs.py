"""The entry point for learning a predictive state representation (PSR) from logs."""

from playalike.core import validation
from playalike.core.parallel import limit_blas_threads
from playalike.data.dataset import read_dataset
from playalike.data.style import StyleLike, read_style
from playalike.data.table import Logs
from playalike.inference.pomdp.psr import PSR
from playalike.inference.pomdp.spectral import fit_spectral_psr

_MAX_WINDOW_LENGTH = 20


@limit_blas_threads()
def learn_psr(logs: Logs, style: StyleLike, rank: int | None = None, window: int = 2) -> PSR:
    """Learn a PSR by the spectral method. Its reports are the logged states, and "(end)".

    An episode starts with the action None, whose report is the initial state. Each behavior policy
    is assumed to depend only on the current state, and to cover every action to be predicted.

    Args:
        logs, style: as for `improve_from_logs`.
        rank: the state dimension. By default, the number of singular values above the noise level.
        window: the maximum length, in steps, of a history and of a test.
    """
    rank = None if rank is None else validation.validate_integer("rank", rank, 1)
    window = validation.validate_integer("window", window, 1, _MAX_WINDOW_LENGTH)
    return fit_spectral_psr(read_dataset(logs, read_style(style)), rank, window)
