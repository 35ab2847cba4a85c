import numpy as np
import pytest

import feedline

FEEDBACK_POLICY = """
def policy(context):
    weights = {name: int(1000 * context.feedback.get(name, 1)) % 7 + 1 for name in context.sizes}
    context.state["seen"] = dict(context.feedback)
    return context.share(weights)
"""


@pytest.fixture
def make_recipe(tmp_path):
    """Recipes over documents of uneven lengths, so that the microbatches' token counts differ."""
    for name, stride in {"up": 1, "down": -1, "leaps": 5}.items():
        with feedline.TokenWriter(tmp_path / name, dtype="uint16") as writer:
            for number in range(100):
                writer.add_document([*(1 + (number + stride * np.arange(number % 9 + 1)) % 15), 0])
    (tmp_path / "policy.py").write_text(FEEDBACK_POLICY)

    def recipe(sources=None, **keys):
        tables = {
            name: {"path": str(tmp_path / name)} | (v if isinstance(v, dict) else {"weight": v})
            for name, v in (sources or {"up": 1, "down": 3}).items()
        }
        data = {"seq_length": 12, "batch_size": 8, "split": "80,20", "sources": tables}
        bounds = {"eod_id": 0, "eod_mask_loss": True, "reset_position_ids": True}
        return {"data": data | bounds | keys}

    recipe.policy = f"{tmp_path / 'policy.py'}:policy"
    return recipe
