"""Model names. Importing this module does not import torch."""

import hashlib
import importlib.util
import inspect
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from pyg_kgrec.errors import InputError, describe_unknown_name

if TYPE_CHECKING:
    from pyg_kgrec.nn.models.base import RecommendationModel

type ModelClass = type[RecommendationModel]

DEFAULT_MODEL = "ensemble"
BUILT_IN_MODELS = {
    "lightkg": "pyg_kgrec.nn.models.lightkg:LightKG",
    "simplerec": "pyg_kgrec.nn.models.simplerec:SimpleRec",
    "kgat": "pyg_kgrec.nn.models.kgat:KGAT",
    "kgin": "pyg_kgrec.nn.models.kgin:KGIN",
    "lightgcn": "pyg_kgrec.nn.models.lightgcn:LightGCN",
    "cfkg": "pyg_kgrec.nn.models.cfkg:CFKG",
    "pinsage": "pyg_kgrec.nn.models.pinsage:PinSAGE",
    "bpr": "pyg_kgrec.nn.models.bpr:BPR",
    "popularity": "pyg_kgrec.nn.models.popularity:Popularity",
    "itemknn": "pyg_kgrec.nn.models.itemknn:ItemKNN",
    "ease": "pyg_kgrec.nn.models.ease:EASE",
    "lightpath": "pyg_kgrec.nn.models.lightpath:LightPath",
    "ensemble": "pyg_kgrec.training.ensemble:Ensemble",
}


def validate_model_name(model: str) -> None:
    """Check a built-in name, or the file of `my_model.py:MyModel`, without importing either."""
    if model.lower() in BUILT_IN_MODELS:
        return
    file_name, _, class_name = model.rpartition(":")
    if not (file_name.endswith(".py") and class_name):
        message = describe_unknown_name("model", model, BUILT_IN_MODELS)
        raise InputError(f"{message} Your own model is given as my_model.py:MyModel.")
    if not Path(file_name).is_file():
        raise InputError(f"The model source file {file_name} does not exist.")


def resolve_model_class(model: "str | ModelClass") -> ModelClass:
    """Return the class for a built-in name, for `my_model.py:MyModel`, or `model` itself."""
    from pyg_kgrec.nn.models.base import RecommendationModel

    model_class: object = model
    if isinstance(model, str):
        validate_model_name(model)
        if model.lower() in BUILT_IN_MODELS:
            return resolve_name(BUILT_IN_MODELS[model.lower()])
        file_name, _, class_name = model.rpartition(":")
        model_class = getattr(_import_file(Path(file_name).resolve()), class_name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, RecommendationModel)):
        raise InputError(f"model must name a subclass of RecommendationModel, got {model!r}.")
    if inspect.isabstract(model_class):
        methods = ", ".join(sorted(model_class.__abstractmethods__))
        raise InputError(f"{model_class.__name__} must implement {methods}.")
    return model_class


def get_model_name(model_class: ModelClass) -> str:
    """Return the built-in name of a class, or else its own name."""
    names = {location: name for name, location in BUILT_IN_MODELS.items()}
    return names.get(f"{model_class.__module__}:{model_class.__name__}", model_class.__name__)


def compute_source_hash(model_class: ModelClass) -> str | None:
    """Return a digest of the file that defines a user's class, or `None` if it has no such file."""
    file_name = getattr(sys.modules.get(model_class.__module__), "__file__", None)
    if file_name is None or model_class.__module__.startswith("pyg_kgrec."):
        return None
    return hashlib.sha256(Path(file_name).read_bytes()).hexdigest()


def _import_file(path: Path) -> object:
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()
    module_name = f"user_model_{digest[:16]}"
    if module_name not in sys.modules:
        specification = importlib.util.spec_from_file_location(module_name, path)
        assert specification and specification.loader
        module = sys.modules[module_name] = importlib.util.module_from_spec(specification)
        try:
            specification.loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]
