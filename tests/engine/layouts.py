"""Random checkpoints with sentence-transformers' configuration files."""

from .checkpoints import edit_json, write_checkpoint, write_json

GRT_MODULES = ["transformer_grt.GRTTransformer", "pooling_circular.CircularPooling"]
STOCK_MODULES = [f"sentence_transformers.models.{name}" for name in ("Transformer", "Pooling", "Normalize")]


def write_layout(directory, modules=(), config=None, pooling=None, transformer=None, tokenizer=None, model=None):
    write_checkpoint(directory, **config or {})
    edit_json(directory / "tokenizer_config.json", **tokenizer or {})
    if modules:
        paths = ["", "1_Pooling", "2_Normalize"]
        entries = [
            {"idx": i, "name": str(i), "path": paths[i], "type": class_name} for i, class_name in enumerate(modules)
        ]
        write_json(directory / "modules.json", entries)
        write_json(
            directory / "1_Pooling/config.json", pooling or {"embedding_dimension": 32, "pooling_mode": "circular"}
        )
        write_json(directory / "sentence_bert_config.json", transformer or {})
        write_json(
            directory / "config_sentence_transformers.json", {"model_type": "SentenceTransformer", **(model or {})}
        )
    return directory
