"""The `train` command."""

import json
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from pyg_kgrec.cli.dataset_options import add_dataset_options
from pyg_kgrec.cli.options import (
    CutoffsOption,
    DatasetArgument,
    DeviceOption,
    HyperparametersOption,
    JsonOption,
    PresetOption,
    ProtocolOption,
    parse_hyperparameters,
)
from pyg_kgrec.cli.train_summary import format_result
from pyg_kgrec.errors import InputError
from pyg_kgrec.registry import BUILT_IN_MODELS, DEFAULT_MODEL, validate_model_name
from pyg_kgrec.settings import (
    FULL_TRAIN_RATIO,
    parse_protocol,
    validate_preset,
    validate_seed,
    validate_train_ratio,
)

INTERRUPTED_EXIT_STATUS = 130


@add_dataset_options
def train_command(
    dataset: DatasetArgument,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"{', '.join(BUILT_IN_MODELS)} or my_model.py:MyModel. Default: {DEFAULT_MODEL}.",
        ),
    ] = None,
    preset: PresetOption = None,
    hyperparameter: HyperparametersOption = None,
    max_epochs: Annotated[int | None, typer.Option(min=1, help="The epoch limit.")] = None,
    train_ratio: Annotated[
        float, typer.Option(metavar="R", help="Keep R / 0.8 of the training rows.")
    ] = FULL_TRAIN_RATIO,
    protocol: ProtocolOption = "transductive",
    shares: Annotated[
        str | None,
        typer.Option(metavar="0.7,0.1,0.2", help="Shares of training, validation and test nodes."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Determines the whole run.")] = 0,
    top_k: CutoffsOption = None,
    analyses: Annotated[
        bool | None, typer.Option(help="Break the test metrics down. Default: under new-users.")
    ] = None,
    device: DeviceOption = None,
    output_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the model, for `recommend`.")
    ] = None,
    refit: Annotated[bool, typer.Option(help="Refit on all interactions before saving.")] = True,
    warm_start: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Start from the weights of a saved model.")
    ] = None,
    checkpoint_directory: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save checkpoints, and resume from them.")
    ] = None,
    as_json: JsonOption = False,
    *,
    dataset_options: dict[str, Any],
) -> None:
    """Train a model, print its validation and test metrics, and optionally save it."""
    if model is not None:
        validate_model_name(model)
    validate_preset(preset)
    parse_protocol(protocol)
    validate_train_ratio(train_ratio)
    validate_seed(seed)
    share_values = _parse_shares(shares, protocol)
    hyperparameters = parse_hyperparameters(hyperparameter)
    if max_epochs is not None:
        hyperparameters["max_epochs"] = max_epochs

    from pyg_kgrec.data import load_dataset
    from pyg_kgrec.recommender import load_recommender, save_recommender, train_recommender
    from pyg_kgrec.recommender.model_file import check_output_file
    from pyg_kgrec.recommender.training import resolve_model
    from pyg_kgrec.training.devices import resolve_device
    from pyg_kgrec.training.distributed import join_process_group

    torch_device = resolve_device(device)
    earlier = load_recommender(warm_start, model, device=torch_device) if warm_start else None
    model_class = resolve_model(model, preset, protocol, train_ratio, earlier, hyperparameters)
    with join_process_group(torch_device) as shard:
        if shard.index > 0:
            warnings.simplefilter("ignore")
        elif output_file is not None:
            check_output_file(output_file)
        start_time = time.perf_counter()
        data = load_dataset(dataset, **dataset_options)
        load_seconds = time.perf_counter() - start_time
        recommender = train_recommender(
            data,
            model_class,
            preset=preset,
            protocol=protocol,
            train_ratio=train_ratio,
            shares=share_values,
            seed=seed,
            top_k=top_k or 10,
            analyses=analyses,
            device=torch_device,
            refit=refit and output_file is not None,
            warm_start=earlier,
            checkpoint_directory=checkpoint_directory,
            **hyperparameters,
        )
    if shard.index > 0:
        return
    result = recommender.result
    result["load_seconds"] = load_seconds
    try:
        if output_file is not None:
            save_recommender(recommender, output_file)
            result["output_file"] = str(output_file)
    finally:
        print(json.dumps(result, indent=2) if as_json else format_result(result))
    if result["is_interrupted"]:
        raise typer.Exit(INTERRUPTED_EXIT_STATUS)


def _parse_shares(text: str | None, protocol: str) -> tuple[float, float, float] | None:
    if text is None:
        return None
    if protocol == "transductive":
        raise InputError("--shares requires --protocol new-users or new-items.")
    try:
        train, validation, test = map(float, text.split(","))
    except ValueError:
        raise InputError(
            f"--shares must be three numbers, as in 0.7,0.1,0.2, got {text!r}."
        ) from None
    return train, validation, test
