"""Real models and the default compile backend: pytest -m slow"""

import pytest
import torch
from support import found, seeded
from torch import nn

import safetorch

pytestmark = pytest.mark.slow
SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MODELS = {
    "GPT2LMHeadModel": {},
    "LlamaForCausalLM": {"intermediate_size": 32},
    "BertLMHeadModel": {"intermediate_size": 32, "is_decoder": True},
    "BertForMaskedLM": {"intermediate_size": 32},
    "T5ForConditionalGeneration": {
        "d_ff": 32,
        "d_kv": 8,
        "num_decoder_layers": 2,
        "decoder_start_token_id": 0,
    },
}


def assert_untouched(program):
    expected = seeded(program)
    safetorch.patch()
    for mode in ("repair", "strict"):
        safetorch.set_mode(mode)
        assert seeded(program) == expected
    assert not found()


@pytest.mark.parametrize("name", MODELS)
def test_transformers_train_and_generate(name):
    kind = getattr(pytest.importorskip("transformers"), name)

    def program():
        model = kind(kind.config_class(**SMALL, **MODELS[name]))
        optimizer = torch.optim.AdamW(model.parameters())
        for tokens in torch.randint(3, 50, (3, 2, 8)):
            optimizer.zero_grad()
            model(
                input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens
            ).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        ways = [{"do_sample": True}, {"num_beams": 2}] if model.can_generate() else []
        return model.state_dict(), [
            model.eval().generate(tokens, max_new_tokens=5, **way) for way in ways
        ]

    assert_untouched(program)


def test_default_compile_backend():
    def program():
        torch.compiler.reset()
        net = nn.Sequential(
            nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.TransformerEncoderLayer(4, 2, 8)
        )
        optimizer = torch.optim.Adam(net.parameters())

        @torch.compile(fullgraph=True)
        def loss(x, y):
            out = net(x).reshape(3, 8) * 2
            out += 1
            return torch.stack(
                [nn.functional.cross_entropy(out, y), out.gather(1, y[:, None]).sum()]
            ).sum()

        step = torch.compile(optimizer.step)
        for x in torch.randn(2, 3, 2, 4):
            optimizer.zero_grad()
            loss(x, torch.tensor([0, 5, 2])).backward()
            step()
        return net.state_dict()

    assert_untouched(program)
