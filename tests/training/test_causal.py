import json
import re
from pathlib import Path

import pytest
import torch

import grt

GREEDY = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
PROMPTS = [[5, 9, 13, 2, 30], [7, 8], [41]]


def generate_tokens(model, prompts, **options):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    output = model.generate(ids, attention_mask=ids != 0, return_dict_in_generate=True, output_logits=True, **options)
    return output.sequences[:, width:], torch.stack(output.logits, 1)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS], ids=["alone", "left-padded"])
def test_cache_does_not_change_generation(tiny_model, kernel_mode, prompts, options):
    model = tiny_model(grt.GRTForCausalLM)
    lengths = []
    model.model.register_forward_hook(lambda _, args, output: lengths.append(output.last_hidden_state.shape[1]))
    cached, uncached = (generate_tokens(model, prompts, use_cache=use, **GREEDY, **options) for use in (True, False))
    assert lengths == [5, *[1] * 11, *range(5, 17)]
    torch.testing.assert_close(cached, uncached, rtol=0, atol=2e-4)


def test_left_padding_does_not_change_generation(tiny_model, kernel_mode):
    model = tiny_model(grt.GRTForCausalLM)
    unbatched = [
        torch.cat(accumulation)
        for accumulation in zip(*(generate_tokens(model, [p], **GREEDY) for p in PROMPTS), strict=True)
    ]
    torch.testing.assert_close(generate_tokens(model, PROMPTS, **GREEDY), unbatched, rtol=0, atol=2e-4)


@pytest.mark.slow
def test_pretrained_model_generates_and_finetunes_to_encoder(
    run_cli, commands, training_data, read_reports, run_without_package
):
    run_cli(f"{commands['pretrain']} --steps 120 -o causal")
    first, *_, last = (report["held-out perplexity"] for report in read_reports("causal"))
    assert last < first / 3
    assert json.loads(Path("causal/config.json").read_text())["use_cache"]

    code = "from transformers import pipeline\n"
    code += (
        "print(pipeline('text-generation', 'causal', trust_remote_code=True)('q1x', max_new_tokens=5, do_sample=False))"
    )
    assert re.search(r"'q1x ?[qa]1[xy]", run_without_package(code).stdout)  # the continuation has the same topic

    run_cli(f"pretrain {training_data}/texts.txt --model causal --block-size 16 --steps 1 -o further")
    assert read_reports("further")[0]["held-out perplexity"] == last
    run_cli(f"{commands['published']} --model causal --steps 2 -o encoder")
    encoder = grt.load("encoder")
    assert encoder.transformers_model.config.is_causal and encoder.encode(["q1x of", "a2y"]).shape == (2, 32)


def test_accumulation_does_not_change_weights(run_cli, commands, read_weights):
    for accumulation in (1, 4):
        run_cli(f"{commands['pretrain']} --steps 5 --accumulation {accumulation} -o in-{accumulation}")
    torch.testing.assert_close(read_weights("in-4"), read_weights("in-1"), rtol=0, atol=1e-4)


def test_rejects_invalid_pretraining_input(run_cli, commands, training_data):
    Path("short.txt").write_text("q1x a1x\n")
    assert (
        "do not fill two blocks"
        in run_cli(commands["pretrain"].replace(f"{training_data}/texts", "short") + " -o a", 1).err
    )
    assert "64 positions" in run_cli(f"{commands['pretrain']} --block-size 65 -o b", 1).err
    assert "is_causal" in run_cli(f"pretrain {training_data}/texts.txt --model {training_data}/encoder -o c", 1).err
    assert "is_causal" in run_cli(f"pretrain {training_data}/texts.txt --model shipped -o c", 1).err
    assert "3 equal parts" in run_cli(f"{commands['pretrain']} --accumulation 3 -o d", 1).err
    assert not list(Path().glob("*.partial"))
