"""The Sunstone head: one linear map per modality, from a frozen vision-language model's states to a shared space.

The method is SRT-Sunstone (space-bacon/SRT). This file imports nothing from the package.
"""

import json
import pickle
import shutil
from dataclasses import asdict, dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

FORMAT_VERSION = 1
POOLINGS = ("mean", "last")
PUBLISHED_REPO = "RiverRider/srt-sunstone-linear-head"
PUBLISHED_FILES = {
    "v1": "sunstone_linear_head.pt",
    "v2": "sunstone_linear_head_v2_jitter30.pt",
    "v3": "sunstone_linear_head_v3_drift.pt",
}
# Some backbones use one token per 28 x 28 pixels. This limit gives about 640 tokens, and leaves COCO photos unscaled.
MAX_PIXELS = 500_000
# A published file does not record its backbone, so infer it from the state width: (backbone, layer, BOS, max_pixels).
_PUBLISHED_BACKBONES = {
    5376: ("google/gemma-4-31B-it", 47, True, None),
    2048: ("Qwen/Qwen2.5-VL-3B-Instruct", 29, False, MAX_PIXELS),
}
_UNKNOWN_BACKBONE = (None, None, True, MAX_PIXELS)
_CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"
_TEXT_ENCODER_DIRECTORY = "text_encoder"
# With the package installed, this lets `SentenceTransformer(directory)` load the head with its backbone.
_MODULES = [{"idx": 0, "name": "0", "path": "", "type": "grt.sunstone.retriever.Retriever"}]


class View(NamedTuple):
    """One pooled state: `hidden_states[layer]`, averaged over the content tokens or taken at the last real one."""

    layer: int
    pooling: str

    def __str__(self) -> str:
        return f"{self.layer}:{self.pooling}"


@dataclass(frozen=True)
class SunstoneConfig:
    """Specifies how states are extracted.

    A side's state is the concatenation of its views. Empty `text_views` means that the head has a text encoder.
    """

    backbone: str | None = None
    image_views: tuple[View, ...] = ()
    text_views: tuple[View, ...] = ()
    prompt: str = "Describe this image."
    processor: dict[str, Any] = field(default_factory=dict)
    bos: bool = True
    max_tokens: int = 64
    max_pixels: int | None = None  # larger images are downscaled before they reach the processor

    def __post_init__(self) -> None:
        for name in ("image_views", "text_views"):
            views = tuple(View(**view) if isinstance(view, dict) else View(*view) for view in getattr(self, name))
            for view in views:
                if not isinstance(view.layer, int) or view.layer < 0 or view.pooling not in POOLINGS:
                    raise ValueError(f"invalid view {view}: layer must be an int >= 0, and pooling in {POOLINGS}")
            object.__setattr__(self, name, views)

    def to_dict(self) -> dict[str, Any]:
        views = {name: [view._asdict() for view in getattr(self, name)] for name in ("image_views", "text_views")}
        return asdict(self) | views


class SideMap(nn.Linear):
    """z = normalize(W (h - mean) + b), in float32."""

    mean: Tensor

    def __init__(self, weight: Tensor, mean: Tensor, bias: Tensor | None = None) -> None:
        bias = weight.new_zeros(weight.shape[:1]) if bias is None else bias
        if weight.ndim != 2 or mean.shape != weight.shape[1:] or bias.shape != weight.shape[:1]:
            shapes = f"weight {tuple(weight.shape)}, bias {tuple(bias.shape)} and mean {tuple(mean.shape)}"
            raise ValueError(f"incompatible projection shapes: {shapes}")
        super().__init__(weight.shape[1], weight.shape[0], device="meta")
        tensors = {"weight": weight, "bias": bias, "mean": mean}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("the projection's weights contain NaN or infinity")
        self.register_buffer("mean", mean)
        self.load_state_dict({k: v.detach().float().contiguous().clone() for k, v in tensors.items()}, assign=True)

    def forward(self, states: Tensor) -> Tensor:
        # Center in float32 even if the head was cast to half precision: the mean is far larger than the residual.
        centered = states - self.mean.float()
        return nn.functional.normalize(nn.functional.linear(centered, self.weight.float(), self.bias.float()), dim=-1)


class SunstoneHead(nn.Module):
    """Maps image states and text states to unit vectors, whose dot product is the score.

    `text_encoder` is set if the text states come from a sentence encoder instead of the backbone. It is the encoder or
    its directory, and is saved with the head. `trained_on` has the first 60 bits of each training photo's digest, so
    that evaluation can exclude those photos.
    """

    def __init__(
        self, image: SideMap, text: SideMap, config: SunstoneConfig | None = None, text_encoder: Any = None
    ) -> None:
        super().__init__()
        if image.out_features != text.out_features:
            raise ValueError(f"output widths differ: image has {image.out_features}, text has {text.out_features}")
        self.image = image
        self.text = text
        self.config = config or SunstoneConfig()
        self.trained_on = torch.empty(0, dtype=torch.int64)
        self.text_encoder: Any
        object.__setattr__(self, "text_encoder", text_encoder)  # not a submodule: it is saved to its own directory

    @torch.no_grad()
    def encode_images(self, states: Any) -> Tensor:
        """Map image `states`, a tensor or array of shape [..., image width], to unit vectors."""
        return self.image(self._validate_states(states, "image"))

    @torch.no_grad()
    def encode_texts(self, states: Any) -> Tensor:
        """Map text `states`, a tensor or array of shape [..., text width], to unit vectors."""
        return self.text(self._validate_states(states, "text"))

    @torch.no_grad()
    def recalibrate(self, image_states: Any = None, text_states: Any = None) -> Self:
        """Replace, in place, the mean of each side whose states are passed. About 200 unpaired states are enough."""
        means = {}
        for side, states in (("image", image_states), ("text", text_states)):
            if states is not None:
                states = self._validate_states(states, side)
                if states.ndim != 2 or len(states) < 2:
                    raise ValueError(f"{side}_states must be a matrix of at least 2 rows, got {tuple(states.shape)}")
                means[side] = states.mean(0)
        if not means:
            raise ValueError("recalibration needs image_states, text_states or both")
        for side, mean in means.items():
            getattr(self, side).mean.copy_(mean)
        return self

    def _validate_states(self, states: Any, side: str) -> Tensor:
        projection = getattr(self, side)
        states = torch.as_tensor(states).to(projection.weight.device, torch.float32)
        if states.shape[-1:] != (projection.in_features,):
            raise ValueError(
                f"expected {side} states of width {projection.in_features}, got shape {tuple(states.shape)}"
            )
        if not states.isfinite().all():
            raise ValueError(f"the {side} states contain NaN or infinity")
        return states

    @classmethod
    def from_published(
        cls, path: str | Path = "v3", *, backbone: str | None = None, layer: int | None = None, **hub_options: Any
    ) -> Self:
        """Read one of the authors' files: a path, "v1" to "v3", a Hub repo (its v3), or "owner/repo/file.pt".

        `backbone` and `layer` are needed only for a file of another width than the published ones.
        """
        file = _resolve_published_file(path, hub_options)
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            image, text = (
                SideMap(checkpoint[side]["weight"], checkpoint[f"mu_{side}"].flatten(), checkpoint[side]["bias"])
                for side in ("img", "txt")
            )
        except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{file} is not a published Sunstone head: expected img, txt, mu_img, mu_txt") from error
        default_backbone, default_layer, bos, max_pixels = _PUBLISHED_BACKBONES.get(
            image.in_features, _UNKNOWN_BACKBONE
        )
        layer = default_layer if layer is None else layer
        image_views, text_views = (() if layer is None else (View(layer, pooling),) for pooling in ("mean", "last"))
        config = SunstoneConfig(backbone or default_backbone, image_views, text_views, bos=bos, max_pixels=max_pixels)
        return cls(image, text, config)

    @classmethod
    def from_pretrained(cls, path_or_id: str | Path, **hub_options: Any) -> Self:
        """Load a head from a directory or the Hub. `hub_options`, such as `revision`, go to `snapshot_download`."""
        directory = Path(path_or_id)
        if not directory.exists():
            if not _is_hub_name(path_or_id, component_count=2):
                raise FileNotFoundError(f"there is no head at {directory}")
            directory = Path(snapshot_download(str(path_or_id), **hub_options))
        settings = _read_config(directory)
        if settings["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path_or_id} has head format {settings['format_version']}: upgrade grt to read it")
        try:
            tensors = load_file(directory / _WEIGHTS_FILE)
            image, text = (
                SideMap(*(tensors[f"{side}.{name}"] for name in ("weight", "mean", "bias")))
                for side in ("image", "text")
            )
            config = SunstoneConfig(**settings["states"])
        except (SafetensorError, KeyError, TypeError) as error:
            raise ValueError(f"the head in {directory} is damaged: {error}") from error
        encoder = directory.resolve() / _TEXT_ENCODER_DIRECTORY if settings.get("text_encoder") else None
        if encoder and not encoder.is_dir():
            raise FileNotFoundError(f"the head in {directory} lacks its {_TEXT_ENCODER_DIRECTORY} directory")
        head = cls(image, text, config, encoder)
        head.trained_on = tensors.get("trained_on", head.trained_on)
        return head

    @staticmethod
    def check_directory(directory: str | Path) -> None:
        """Raise unless `directory` contains a head."""
        _read_config(Path(directory))

    def save_pretrained(self, directory: str | Path) -> None:
        """Save the head. `directory` changes only after all files are written, and other files in it are kept."""
        directory = Path(directory)
        if any((directory / name).exists() for name in (_CONFIG_FILE, _WEIGHTS_FILE, _TEXT_ENCODER_DIRECTORY)):
            self.check_directory(directory)
        directory.mkdir(parents=True, exist_ok=True)
        settings = {
            "model_type": "sunstone_head",
            "format_version": FORMAT_VERSION,
            "text_encoder": self.text_encoder is not None,
            "states": self.config.to_dict(),
        }
        with TemporaryDirectory(dir=directory, prefix=".saving-") as name:
            staging_directory = Path(name)
            for file, content in ((_CONFIG_FILE, settings), ("modules.json", _MODULES)):
                (staging_directory / file).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
            save_file(self.state_dict() | {"trained_on": self.trained_on}, staging_directory / _WEIGHTS_FILE)
            if isinstance(self.text_encoder, str | Path):
                shutil.copytree(self.text_encoder, staging_directory / _TEXT_ENCODER_DIRECTORY)
            elif self.text_encoder is not None:
                self.text_encoder.save(str(staging_directory / _TEXT_ENCODER_DIRECTORY), create_model_card=False)
            for weights in staging_directory.rglob("*.safetensors"):  # safetensors creates files with mode 0600
                shutil.copymode(staging_directory / _CONFIG_FILE, weights)
            relative_paths = [
                file.relative_to(staging_directory) for file in staging_directory.rglob("*") if file.is_file()
            ]
            # Remove the weights first and add them last, so that a crash never pairs them with another config.
            (directory / _WEIGHTS_FILE).unlink(missing_ok=True)
            for entry in sorted(relative_paths, key=lambda entry: entry == Path(_WEIGHTS_FILE)):
                (directory / entry).parent.mkdir(parents=True, exist_ok=True)
                (staging_directory / entry).replace(directory / entry)

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload the head as `grt upload head` does, and return the URL. `private` applies to a new repo."""
        for uploader in entry_points(group="grt_embedding", name="push_head"):
            return uploader.load()(self, repo_id, private, token)
        raise ImportError("push_to_hub needs the package grt-embedding")


def _read_config(directory: Path) -> dict[str, Any]:
    try:
        settings = json.loads((directory / _CONFIG_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise ValueError(f"{directory} is not a Sunstone head: it has no readable {_CONFIG_FILE}") from error
    if not isinstance(settings, dict) or settings.get("model_type") != "sunstone_head":
        raise ValueError(f"{directory} contains another kind of model, not a Sunstone head")
    if not isinstance(settings.get("format_version"), int):
        raise ValueError(f"the head in {directory} is damaged: {_CONFIG_FILE} has no format_version")
    return settings


def _is_hub_name(name: str | Path, component_count: int) -> bool:
    """Return whether `name` can be a Hub name. A mistyped path inside an existing directory cannot."""
    components = str(name).split("/")
    return (
        isinstance(name, str)
        and len(components) == component_count
        and bool(components[0])
        and not Path(components[0]).exists()
    )


def _resolve_published_file(path: str | Path, hub_options: dict[str, Any]) -> Path:
    if Path(path).is_file():
        return Path(path)
    name = PUBLISHED_FILES.get(str(path), str(path))
    if name in PUBLISHED_FILES.values():
        repo = PUBLISHED_REPO
    elif _is_hub_name(path, component_count=3) and name.endswith(".pt"):
        repo, name = name.rsplit("/", 1)
    elif _is_hub_name(path, component_count=2) and not name.endswith(".pt"):
        repo = name
        name = PUBLISHED_FILES["v3"]
    else:
        raise FileNotFoundError(f"there is no file {path}; published heads are named {', '.join(PUBLISHED_FILES)}")
    return Path(hf_hub_download(repo, name, **hub_options))
