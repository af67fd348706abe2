"""Training: `train` runs a whole `Recipe`, and the rest are its pure parts, for your own loop."""

from jaxbart.engine.examples import Batch
from jaxbart.recipe import Recipe
from jaxbart.training import noise
from jaxbart.training.loop import train
from jaxbart.training.losses import example_losses, loss, seq2seq_batch
from jaxbart.training.optimizers import adamw, polynomial_schedule, transformer_schedule
from jaxbart.training.steps import TrainState, eval_step, train_step

__all__ = [
    "Batch",
    "Recipe",
    "TrainState",
    "adamw",
    "eval_step",
    "example_losses",
    "loss",
    "noise",
    "polynomial_schedule",
    "seq2seq_batch",
    "train",
    "train_step",
    "transformer_schedule",
]
