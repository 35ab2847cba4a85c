"""A batch's document bounds, given to a real variable-length attention kernel."""

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import feedline

LENGTH = 256
END_TOKEN = 0


def test_cu_seqlens_make_flash_attention_see_each_document_alone(gpu, tmp_path):
    from torch.nn.attention.varlen import varlen_attn

    with feedline.TokenWriter(tmp_path / "text", dtype="uint16") as writer:
        for size in np.random.default_rng(0).integers(1, 90, 200):
            writer.add_document([1] * size + [END_TOKEN])
    data = {"seq_length": LENGTH, "batch_size": 4, "eod_id": END_TOKEN, "cu_seqlens": True}
    with feedline.Loader(
        {"data": data | {"sources": {"a": {"path": tmp_path / "text"}}}}
    ) as loader:
        batch = next(loader)
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(3, LENGTH, 2, 64, generator=generator).to(gpu, torch.bfloat16)
    for row, tokens in enumerate(batch["tokens"]):
        bounds = torch.as_tensor(np.unique(batch["cu_seqlens"][row])).to(gpu)  # without the padding
        longest = int(batch["max_seqlen"][row])
        flash = varlen_attn(*states, bounds, bounds, longest, longest, window_size=(-1, 0))

        is_end = torch.as_tensor(tokens == END_TOKEN).long().to(gpu)
        document = is_end.cumsum(0) - is_end
        visible = (document[:, None] == document[None, :]).tril()
        masked = scaled_dot_product_attention(*states.double().transpose(1, 2), attn_mask=visible)
        assert len(bounds) > 3
        torch.testing.assert_close(flash.double(), masked.transpose(0, 1), atol=0.03, rtol=0)
