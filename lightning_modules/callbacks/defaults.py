"""The callbacks that a run has without being asked."""

from collections.abc import Sequence

from lightning import Callback, Trainer

from .compiling import CompileForward
from .cuda_graph import CudaGraph
from .divergence import StopIfDiverged
from .fit_to_data import FitToData
from .kept_connectomes import KeepConnectomes
from .learning_rate import LogLearningRate, RecipeSchedule, ResumePlateauSchedulers
from .reproducibility import RandomState, ResumeBetweenEpochs, StartOnOurData, SyncProcesses

OF_ANY_MODULE: tuple[type[Callback], ...] = (
    SyncProcesses,
    RandomState,
    StartOnOurData,
    ResumeBetweenEpochs,
    ResumePlateauSchedulers,
    LogLearningRate,
    StopIfDiverged,
    KeepConnectomes,
)
OF_A_CLASSIFIER = (*OF_ANY_MODULE, FitToData, RecipeSchedule, CompileForward, CudaGraph)


def add_to(trainer: Trainer, kinds: Sequence[type[Callback]] = OF_A_CLASSIFIER) -> list[Callback]:
    """Adds and returns those that the Trainer lacks.

    They go ahead of the user's callbacks. Those that `configure_callbacks` returns would come last.
    """
    callbacks: list[Callback] = vars(trainer)["callbacks"]
    present = {type(callback) for callback in callbacks}
    callbacks[:0] = added = [kind() for kind in kinds if kind not in present]
    return added
