"""Finding a model's files, on disk or on the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import errors, snapshot_download

from breakeven_core.errors import ModelError

# No code and no pickle: only configs, tokenizers, templates and, for engines, safetensors.
_DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHT_FILES = ["model*.safetensors"]


def model_folder(model: str, revision: str | None = None, *, weights: bool = False) -> Path:
    """The folder that holds `model`, downloading what is missing."""
    folder = Path(model)
    if not folder.is_dir():
        if model.startswith(("/", ".", "~")):
            raise ModelError(f"model folder {model!r} does not exist")
        folder = _download(model, revision, _DESCRIPTION_FILES + _WEIGHT_FILES * weights)
    if not (folder / "config.json").is_file():
        raise ModelError(f"model {model!r} has no config.json, so it is not a transformers model")
    return folder


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except errors.GatedRepoError:
        problem = "is gated: accept its licence on the Hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a Hub model: check the name, or set HF_TOKEN if private"
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        problem = f"is not a folder and could not be fetched from the Hub: {cause}"
    raise ModelError(f"model {model!r} {problem}")
