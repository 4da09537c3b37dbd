"""Run every GPU kernel in the Metal emulator under AddressSanitizer, whose runtime must be preloaded.

It ends with a deliberate overflow, so a working sanitizer always exits with a report.
"""

import os
import types

import torch

from .. import cases
from . import builds, metal


def main():
    del os.environ["LD_PRELOAD"]  # the compiler does not need it
    metal.SANITIZER_FLAGS[:] = ["-O1", "-fsanitize=address"]
    backend = types.SimpleNamespace(kernel=builds.load_metal_kernel(), device="cpu", is_gpu=True)
    torch.manual_seed(0)
    for token_count, dtype in ((1, torch.float32), (131, torch.float16)):
        for case in (
            *(make_case(token_count) for make_case in cases.CASE_FACTORIES),
            cases.make_cascade_case(token_count, group_size=16, group_count=2, stage_count=3),
            cases.make_cascade_case(token_count, group_size=12, group_count=2, stage_count=2, cascade_count=4),
            cases.make_feed_forward_case(token_count, hidden_size=384, intermediate_size=1024, stage_count=9),
        ):
            cases.assert_matches_float64(backend, case, dtype)
    print("All cases passed", flush=True)

    x = torch.ones(2, 8)
    x.untyped_storage().resize_(x.nbytes - x.itemsize)
    backend.kernel.pearl_norm(x, torch.ones(8))


if __name__ == "__main__":
    main()
