import copy

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from grt.training.active_rows import ActiveRowAdamW
from grt.training.divergence import clip_gradients


@given(st.lists(st.lists(st.integers(0, 39), min_size=1), min_size=1, max_size=6), st.integers(0, 5), st.booleans())
def test_sparse_steps_match_dense_adamw_across_resume(batches, resume_step, has_weight_decay):
    options = {"lr": 0.1, "weight_decay": 0.1 * has_weight_decay}
    dense = torch.nn.Parameter(torch.randn(40, 16, generator=torch.Generator().manual_seed(0)))
    sparse = copy.deepcopy(dense)
    reference = torch.optim.AdamW([dense], **options)
    optimizer = ActiveRowAdamW([sparse], **options)
    for step, ids in enumerate(batches):
        if step == resume_step:  # from the state of the dense optimizer
            optimizer = ActiveRowAdamW([sparse], **options)
            optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
        for table in (dense, sparse):
            table.grad = None
            F.embedding(torch.tensor(ids), table, sparse=table is sparse).square().sum().backward()
        torch.nn.utils.clip_grad_norm_([dense], 1.0)
        clip_gradients([sparse])
        reference.step()
        optimizer.step()
    torch.testing.assert_close(sparse, dense)
    torch.testing.assert_close(optimizer.state[sparse], reference.state[dense])
