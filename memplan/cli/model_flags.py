"""Defines the flags that name a model and complete its step. Analyze, suggest and train all take them."""

from dataclasses import dataclass, fields
from typing import Annotated, Any

from typer import Option

from memplan.cli import options
from memplan.errors import InputError
from memplan.workload import ModelRequest

_SCHEDULE_HELP = (
    "exponential:epochs=2.5,factor=0.94, polynomial:steps=90000,power=0.9, "
    "or a table such as epochs:0=0.1,30=0.01 or examples:0=0.1,1e6=0.01."
)


@dataclass(frozen=True)
class ModelFlags:
    model: options.Model = None
    script_arguments: options.ScriptArguments = None
    config_path: Annotated[
        str | None, Option(metavar="FILE", help="A pipeline config, in place of MODEL.")
    ] = None
    input_shapes: options.InputShapes = None
    image_size: Annotated[int | None, Option(metavar="N", help="Short for --input-shape N,N,3.")] = None
    inputs: Annotated[
        str | None, Option(metavar="NAMES", help="The tensors at which a saved graph's model starts.")
    ] = None
    outputs: Annotated[
        str | None, Option(metavar="NAMES", help="The tensors at which it ends, or its training op.")
    ] = None
    signature: Annotated[str | None, Option(metavar="NAME", help="Which of a SavedModel's to take.")] = None
    trust: Annotated[
        bool, Option("--trust", help="Run the code that a model file holds, such as a Lambda layer's.")
    ] = False
    num_classes: options.NumClasses = None
    loss: options.Loss = None
    weights: Annotated[str | None, Option(metavar="FILE", help="Weights to start from.")] = None
    fine_tune_checkpoint: Annotated[
        str | None,
        Option(metavar="PATH", help="A TensorFlow 1 or memplan checkpoint to start from, or none."),
    ] = None
    fine_tune_type: Annotated[
        str | None, Option(metavar="KIND", help="all, classification (the backbone) or segmentation.")
    ] = None
    freeze_backbone: Annotated[bool | None, Option(help="Train only the head.", show_default=False)] = None
    optimizer: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="sgd, momentum, nesterov, adam, adamw, another of Keras, or none to only evaluate.",
        ),
    ] = None
    learning_rate: Annotated[
        float | None, Option(metavar="RATE", help="A constant rate, or a schedule's first.")
    ] = None
    learning_rate_schedule: Annotated[str | None, Option(metavar="KIND:SETTINGS", help=_SCHEDULE_HELP)] = None
    clip_norm: Annotated[
        float | None,
        Option(metavar="NORM", help="Clip the gradients' global norm, and log it. inf only logs it."),
    ] = None
    loss_scale: Annotated[
        float | None,
        Option(
            metavar="FACTOR",
            help="A fixed scale for the loss's gradients; in mixed_float16 the dynamic one's start.",
        ),
    ] = None
    precision: Annotated[
        str | None,
        Option(metavar="POLICY", help="float32, mixed_float16 or mixed_bfloat16. Default: the model's own."),
    ] = None
    xla: Annotated[
        bool | None,
        Option(help="Compile the step with XLA. Default: as Keras would on the device.", show_default=False),
    ] = None
    accumulate: Annotated[
        int, Option(metavar="N", help="Split each batch into N micro-batches, and add up their gradients.")
    ] = 1
    split: Annotated[bool, Option(help="Let the search run regions in slices, and rerun loops.")] = True
    offload: Annotated[
        str | None,
        Option(metavar="SIZE", help="Host memory that a plan may use for each card. It implies --no-xla."),
    ] = None
    shard_optimizer: Annotated[
        bool,
        Option("--shard-optimizer", help="Each replica holds and updates a share of the optimizer's state."),
    ] = False
    largest_shape: Annotated[
        str | None,
        Option(metavar="SHAPES", help="One plan for a script's batches up to this, such as 32,512."),
    ] = None
    buckets: Annotated[
        str | None, Option(metavar="LENGTHS", help="Pad a script's batches with zeros to these lengths.")
    ] = None
    regularization: Annotated[
        bool | None, Option(help="Whether the loss has the model's penalties.", show_default=False)
    ] = None
    sync_bn: Annotated[
        bool, Option("--sync-bn", help="Take batch norm's statistics over all replicas, not each one's.")
    ] = False
    model_args: options.ModelArgs = None
    depth_multiplier: Annotated[float | None, Option(metavar="FACTOR", help="The width of mobilenet_v1.")] = (
        None
    )
    quantize: Annotated[bool | None, Option(help="Train mobilenet_v1 for 8 bits.", show_default=False)] = None
    pruning_hparams: Annotated[
        str | None,
        Option(metavar="NAME=VALUE,...", help="How mobilenet_v1 is pruned, as in target_sparsity=0.8."),
    ] = None

    def files(self) -> list[str | None]:
        """The paths that these flags may name."""
        return [self.model, (self.model or "").rpartition(":")[0], self.config_path, self.weights]

    @property
    def is_script(self) -> bool:
        return (self.model or "").lower().endswith(".py")

    def request(self) -> ModelRequest:
        sources = [source for source in (self.model, self.config_path) if source is not None]
        if len(sources) != 1:
            raise InputError(
                "Name one MODEL, or give --config-path. `memplan models` lists the built-in ones."
            )
        shapes = list(self.input_shapes or ())
        if self.image_size is not None:
            shapes.append(f"{self.image_size},{self.image_size},3")
        named = {name: getattr(self, name) for name in ("depth_multiplier", "quantize", "pruning_hparams")}
        keywords = [f"{name}={value!r}" for name, value in named.items() if value is not None]
        values: dict[str, Any] = vars(self) | {
            "source": sources[0],
            "script_arguments": tuple(self.script_arguments or ()),
            "live": None,
            "state_offload": None,
            "input_shapes": tuple(shapes),
            "model_args": (*(self.model_args or ()), *keywords),
            "fine_tune_checkpoint": self.fine_tune_checkpoint or None,
        }
        return ModelRequest(**{field.name: values[field.name] for field in fields(ModelRequest)})
