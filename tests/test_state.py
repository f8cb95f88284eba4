"""States that are too large for one file."""

import pytest
from kit import make_run, same_tensors, train_here
from safetensors.torch import load_file

from tagloom.engine.errors import TagloomError
from tagloom.engine.training.outputs import state

SETTINGS = {"mode": "full", "steps": 4, "ema_decay": 0.9}


@pytest.fixture
def stopped(tmp_path, data, models, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(state, "PIECE_BYTES", 500_000)
        return train_here(make_run(tmp_path / "split", data, models["sd15"], **SETTINGS), stop_after=2)


def test_a_state_in_pieces_resumes_to_the_weights_of_an_unbroken_run(stopped, tmp_path, data, models):
    for kind in ("weights", "average", "optimizer"):
        pieces = [load_file(path).values() for path in stopped.latest_state().folder.glob(f"{kind}*")]
        assert len(pieces) > 2
        assert all(sum(t.nbytes for t in piece) < 500_000 + max(t.nbytes for t in piece) for piece in pieces)
    unbroken = train_here(make_run(tmp_path / "whole", data, models["sd15"], **SETTINGS))
    assert same_tensors(load_file(train_here(stopped).result), load_file(unbroken.result))


def test_a_lost_piece_of_the_optimizer_is_noticed(stopped):
    max(stopped.latest_state().folder.glob("optimizer-?.*")).unlink()
    with pytest.raises(TagloomError, match="damaged"):
        train_here(stopped)
