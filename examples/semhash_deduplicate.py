"""Remove near-duplicate texts with SemHash, without torch. Requires `semhash`.

python examples/semhash_deduplicate.py
"""

from semhash import SemHash

import grt

TEXTS = [
    "How do I reset my password?",
    "How can I reset my password?",
    "Parcels arrive within three working days.",
    "Parcels arrive in three working days.",
    "The kitchen serves lunch from noon to two.",
]


def build_index(texts: list[str]) -> SemHash:
    return SemHash.from_records(texts, model=grt.Encoder())


def main() -> None:
    for text in build_index(TEXTS).self_deduplicate(threshold=0.85).selected:
        print(text)


if __name__ == "__main__":
    main()
