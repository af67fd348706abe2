"""Join the other processes of a run: those that its recipe names, or that a launcher started."""

import os
import signal
import threading
from importlib.util import find_spec

import jax

from jaxbart.errors import JaxbartError
from jaxbart.training.recipe import Recipe


def join_processes(recipe: Recipe) -> None:
    """JAX finds whatever the recipe leaves out, under Slurm, Open MPI or on a TPU pod."""
    processes, shares_host = _launched()
    if not jax.distributed.is_initialized():
        if recipe.coordinator or processes > 1:
            _initialize(recipe, shares_host)
        elif find_spec("libtpu"):
            _join_any_pod(recipe)
    if jax.distributed.is_initialized() and threading.current_thread() is threading.main_thread():
        # JAX has taken SIGTERM, and would only note it. This gives it back.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def _launched() -> tuple[int, bool]:
    """How many processes srun or mpirun started with this one, and whether they share hosts."""

    def count(name: str) -> int:
        return int(value) if (value := os.environ.get(name, "")).isdecimal() else 1

    if "SLURM_STEP_NODELIST" in os.environ:  # A batch script itself has the others, but not this.
        return count("SLURM_NTASKS"), count("SLURM_NTASKS") > count("SLURM_STEP_NUM_NODES")
    return count("OMPI_COMM_WORLD_SIZE"), count("OMPI_COMM_WORLD_LOCAL_SIZE") > 1


def _initialize(recipe: Recipe, shares_host: bool) -> None:
    # JAX gives each process one GPU. An empty list leaves all to one that is alone on its host.
    is_chosen = shares_host or "JAX_LOCAL_DEVICE_IDS" in os.environ
    try:
        jax.distributed.initialize(
            recipe.coordinator,
            recipe.processes if recipe.coordinator else None,
            recipe.process_id if recipe.coordinator else None,
            local_device_ids=None if is_chosen else [],
            # By default it listens on every interface, and it has no authentication.
            coordinator_bind_address=os.environ.get(
                "JAX_COORDINATOR_BIND_ADDRESS", recipe.coordinator
            ),
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise JaxbartError(
            f"Could not join the other processes ({cause}); check --coordinator. In Python, call "
            "jax.distributed.initialize before anything makes an array."
        ) from None


def _join_any_pod(recipe: Recipe) -> None:
    """Only JAX can tell whether this TPU is part of a pod. If it is not, joining may fail."""
    try:
        _initialize(recipe, shares_host=False)
    except JaxbartError:
        if jax.process_count() > 1:
            raise
