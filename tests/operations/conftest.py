import numpy as np
import pytest


@pytest.fixture
def marked_ids():
    """Makes the token ids of a reply that `watermark` marked, at the highest entropy."""

    def generate(watermark, length=80, seed=0, tokens=range(1, 1001)):
        rng = np.random.default_rng(seed)
        ids = rng.choice(tokens, watermark.window).tolist()
        while len(ids) < length:
            p = watermark.reweight(
                ids[-watermark.window :], np.array(tokens), np.full(len(tokens), 1 / len(tokens))
            )
            ids.append(int(rng.choice(tokens, p=p)))
        return ids

    return generate
