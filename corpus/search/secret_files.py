"""Recognizing private keys and environment files, which are searched only when they are named."""

import re
from pathlib import Path

_KEY_FILE_NAME = re.compile(r"id_(?:rsa|dsa|ecdsa|ed25519)(?:[_-][\w-]+)?|.+\.(?:ppk|p8|p12|pfx)")
# A header counts only with a body, so documentation and source code that mention it are still searched.
_PRIVATE_KEY = re.compile(
    r"BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)? ?----.{0,300}?[A-Za-z0-9+/]{40}"
    r"|\APuTTY-User-Key-File-"
    r"|AGE-SECRET-KEY-1[A-Z0-9]{58}"
    r"|aws_secret_access_key\s*=\s*[A-Za-z0-9+/]{40}",
    re.DOTALL,
)
_ENVIRONMENT_NAME_PARTS = {"env", "envrc", "dotenv", "secret", "secrets", "credentials"}
_VARIABLE_ASSIGNMENT = re.compile(r"(?:export\s+)?[A-Za-z_]\w*=")


def is_secret_file(path: str, prefix: str) -> bool:
    """Return whether the text file `path`, which starts with `prefix`, is a private key or an environment file."""
    name = Path(path).name.lower()
    if name.endswith(".env") or _KEY_FILE_NAME.fullmatch(name) or _PRIVATE_KEY.search(prefix):
        return True
    if _ENVIRONMENT_NAME_PARTS.isdisjoint(re.split(r"[._~ -]", name)):
        return False
    # `env.production` and `prod.env.bak` consist of assignments, and `env.py` does not.
    lines = [line for line in map(str.strip, prefix.splitlines()) if line and not line.startswith("#")]
    return 2 * sum(bool(_VARIABLE_ASSIGNMENT.match(line)) for line in lines) > len(lines)
