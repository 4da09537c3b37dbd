"""The training sections of a model card. They name the data files, and never quote the data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from ..publishing.cards import CAUSAL, ENCODER, create_card, escape_markdown
from .settings import Settings


def format_model_label(name: str | None) -> str:
    """Return a Hub id unchanged, and a directory's name without its parent path."""
    if name in (None, "shipped"):
        return "the checkpoint shipped with grt-embedding"
    return Path(name).resolve().name if Path(name).exists() else name


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def format_stage_section(title: str, settings: Settings, reports: Sequence[Mapping[str, float]]) -> str:
    """Format the settings that affect the weights, and about ten of the reports."""
    values = asdict(settings) | {"checkpoint_steps": None} | ({"epochs": None} if settings.steps else {})
    settings_line = ", ".join(f"{key} {escape_markdown(value)}" for key, value in values.items() if value is not None)
    paragraphs = [f"## {title}", settings_line]
    if reports:
        names = list(reports[-1])
        sampled = [*reports[: -1 : max(len(reports) // 10, 1)], reports[-1]]
        rows = [[escape_markdown(report[name]) if name in report else "" for name in names] for report in sampled]
        paragraphs.append(_format_table([escape_markdown(name) for name in names], rows))
    return "\n\n".join(paragraphs)


def format_scores_section(title: str, scores: Mapping[str, float]) -> str:
    return f"## {title}\n\n" + "\n".join(f"- {escape_markdown(name)}: {value:.4f}" for name, value in scores.items())


def create_model_card(
    name: str, command: str, metadata: Mapping[str, Sequence[str]], sections: Sequence[str], causal: bool = False
) -> str:
    """Return the card's Markdown. `metadata` maps each label of the Origin section to its values."""
    items = [f"- {label}: {', '.join(map(escape_markdown, values))}" for label, values in metadata.items() if values]
    origin = "\n".join([f"## Origin\n\nTrained with `grt {command}`.\n", *items])
    return create_card(CAUSAL if causal else ENCODER, name, [origin, *sections]).content
