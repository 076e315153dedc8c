"""Valid values of the settings of a run. The command line checks them without importing torch."""

from enum import StrEnum

from pyg_kgrec.errors import InputError, describe_unknown_name

FULL_TRAIN_RATIO = 0.8
RECIPES = ("default", "paper")


class EvaluationProtocol(StrEnum):
    TRANSDUCTIVE = "transductive"
    NEW_USERS = "new-users"
    NEW_ITEMS = "new-items"


def parse_protocol(protocol: str) -> EvaluationProtocol:
    if protocol not in EvaluationProtocol:
        raise InputError(describe_unknown_name("protocol", protocol, map(str, EvaluationProtocol)))
    return EvaluationProtocol(protocol)


def validate_train_ratio(train_ratio: float) -> None:
    if not 0 < train_ratio <= FULL_TRAIN_RATIO:
        raise InputError(
            f"train_ratio (--train-ratio) must be in (0, {FULL_TRAIN_RATIO}], got {train_ratio}. "
            f"{FULL_TRAIN_RATIO} keeps all training rows."
        )


def validate_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise InputError(f"seed (--seed) must be in [0, 2**63), got {seed}.")


def validate_preset(preset: str | None) -> None:
    if preset is not None and preset not in RECIPES:
        raise InputError(describe_unknown_name("preset", preset, RECIPES))
