"""The Python files that are copied into a checkpoint."""

import ast
import sys

from transformers.dynamic_module_utils import get_imports, get_relative_import_files

# sentence-transformers and its dependencies.
LIBRARIES = {"huggingface_hub", "numpy", "safetensors", "sentence_transformers", "tokenizers", "torch", "transformers"}


def test_files_parse_on_python_3_13_and_import_only_known_libraries(root):
    entries = [root / "modeling_grt.py"]
    files = {*map(str, entries), *(file for entry in entries for file in get_relative_import_files(entry))}
    assert len(files) == 18
    for file in files:
        ast.parse((root / file).read_text(), file, feature_version=(3, 13))
        assert set(get_imports(file)) - sys.stdlib_module_names <= LIBRARIES, file
