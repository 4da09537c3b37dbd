"""Model cards for training and uploads. A card keeps its scores only if they were measured on the published weights."""

import hashlib
import json
import logging
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CardData, ModelCard, ModelCardData, RepoCard
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from ..building.kernel import TREE
from ..engine import SHIPPED
from .staging import WEIGHTS, copy_files, find_reachable, glob_files

logger = logging.getLogger("grt")
_WEIGHTS_KEY = "weights_sha256"
_SHIPPED_NAME = "grt-embedding"  # under `model-index`, in the card of every release
_GENERATED_CARD_MARKER = "<!--\n## Model Card Authors"  # in sentence-transformers' template
_GRT_CREDIT = "built on the Geometric Rotation Transformer (GRT) of MatterWave AI."


@dataclass(frozen=True)
class CardTemplate:
    """The metadata and text that all cards of one model type share."""

    metadata: dict[str, Any]
    summary: str
    snippet: str  # Python code; {name} is replaced by the quoted model name

    def format_usage(self, name: str) -> str:
        quoted = json.dumps(name, ensure_ascii=False).replace("`", r"\x60")  # a backtick could end the code block
        return f"## Load the model\n\n```python\n{self.snippet.format(name=quoted)}\n```"


ENCODER = CardTemplate(
    {
        "library_name": "sentence-transformers",
        "pipeline_tag": "sentence-similarity",
        "tags": ["sentence-transformers", "feature-extraction", "custom_code", "grt"],
    },
    f"A sentence encoder {_GRT_CREDIT}",
    """from sentence_transformers import SentenceTransformer

model = SentenceTransformer({name}, trust_remote_code=True)
vectors = model.encode(["A man plays a guitar.", "Someone is making music."])""",
)
CAUSAL = CardTemplate(
    {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["custom_code", "grt"]},
    f"A causal language model {_GRT_CREDIT}",
    """from transformers import pipeline

generate = pipeline("text-generation", {name}, trust_remote_code=True)
generate("The history of", max_new_tokens=20)""",
)
HEAD = CardTemplate(
    {"tags": ["sunstone", "image-text-retrieval"]},
    "A linear image-text head on the hidden states of a frozen vision-language model, after SRT-Sunstone "
    "(space-bacon/SRT). `config.json` names the backbone, and says how its states are read.",
    """from transformers.dynamic_module_utils import get_class_from_dynamic_module

SunstoneHead = get_class_from_dynamic_module("sunstone_head.SunstoneHead", {name})  # or grt.SunstoneHead
head = SunstoneHead.from_pretrained({name})
scores = head.encode_texts(text_states) @ head.encode_images(image_states).T""",
)


def escape_markdown(value: object) -> str:
    """Format `value` as literal Markdown text that is also safe inside a table cell."""
    if isinstance(value, int | float):
        return f"{value:.4g}" if isinstance(value, float) else str(value)
    return "`" + re.sub(r"[`\s]+", " ", str(value)).replace("|", r"\|") + "`"


def create_card(template: CardTemplate, name: str, sections: Sequence[str] = ()) -> ModelCard:
    text = "\n\n".join([f"# {escape_markdown(name)}", template.summary, template.format_usage(name), *sections])
    return ModelCard(f"---\n{ModelCardData(**template.metadata).to_yaml()}\n---\n\n{text}\n")


def create_kernel_card(repo_id: str, version: int) -> RepoCard:
    """Render the kernel tree's card template with the variables that kernel-builder sets."""
    return RepoCard.from_template(CardData(), str(TREE / "CARD.md"), repo_id=repo_id, version=version)


def write_encoder_card(source: Path, staging_directory: Path, repo_id: str) -> None:
    metadata, text = _read_card(source / "README.md")
    weights_digest = _compute_weights_digest(source)
    if _is_stale_card(metadata, weights_digest):
        logger.warning("%s describes other weights, so a new card is published instead.", source / "README.md")
        metadata = {key: metadata[key] for key in ("license", "language") if key in metadata}
        text = ""
    elif _GENERATED_CARD_MARKER in text:
        logger.warning("%s may quote training data, so only its metadata is published.", source / "README.md")
        metadata = {key: value for key, value in metadata.items() if key != "widget"}
        text = ""
    directory_name = re.escape(source.resolve().name)
    text = re.sub(rf"""SentenceTransformer\(['"]{directory_name}['"],""", f'SentenceTransformer("{repo_id}",', text)
    _stage_card(ENCODER, repo_id, metadata | {_WEIGHTS_KEY: weights_digest}, text, source, staging_directory)


def write_head_card(source: Path, staging_directory: Path, repo_id: str) -> None:
    _stage_card(HEAD, repo_id, *_read_card(source / "README.md"), source, staging_directory)


def _read_card(path: Path) -> tuple[dict[str, Any], str]:
    content = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    if not REGEX_YAML_BLOCK.search(content):
        return {}, content.strip()
    try:
        card = RepoCard(content)  # ModelCard would rewrite the author's `model-index`
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise ValueError(f"the metadata in {path} is not valid YAML of `key: value` lines: {error}") from None
    return card.data.to_dict(), card.text.strip()


def _compute_weights_digest(directory: Path) -> str:
    digest = hashlib.sha256()
    for name in sorted(glob_files(directory, WEIGHTS)):
        with (directory / name).open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()


def _is_stale_card(metadata: dict[str, Any], weights_digest: str) -> bool:
    """Detect a stale card: `SentenceTransformer.save` copies the loaded card and its scores beside changed weights."""
    if _WEIGHTS_KEY in metadata:
        return metadata[_WEIGHTS_KEY] != weights_digest
    scored_names = [entry.get("name") for entry in metadata.get("model-index") or [] if isinstance(entry, dict)]
    return _SHIPPED_NAME in scored_names and weights_digest != _compute_weights_digest(SHIPPED)


def _stage_card(
    template: CardTemplate, repo_id: str, metadata: dict[str, Any], text: str, source: Path, staging_directory: Path
) -> None:
    """Stage a card with the author's `metadata` and `text`. Missing parts come from `template`."""
    if isinstance(base := metadata.get("base_model"), str) and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base):
        del metadata["base_model"]  # the Hub rejects a local path
    if text and f'"{repo_id}"' not in text:
        usage_section_pattern = (
            r"## Load (?:the model|from the Hub)\n\n```python\n[^`]*```"  # it refers to another repo
        )
        text = f"{re.sub(usage_section_pattern, '', text).strip()}\n\n{template.format_usage(repo_id)}"
    card = create_card(template, repo_id)
    card.data = CardData(**template.metadata | metadata)
    if text:
        card.text = f"\n{text}\n"
    card.save(staging_directory / "README.md")

    def list_linked_docs(name: str) -> list[str]:
        if not name.endswith(".md"):
            return []
        page = text if name == "README.md" else (source / name).read_text(encoding="utf-8")
        links = re.findall(r"\]\(([\w./-]+\.(?:md|png|svg|jpg))[#)]", page)
        paths = (posixpath.normpath(posixpath.join(posixpath.dirname(name), link)) for link in links)
        return [path for path in paths if path.startswith("docs/") and "/." not in path and (source / path).is_file()]

    copy_files(source, find_reachable(["README.md"], list_linked_docs)[1:], staging_directory)
