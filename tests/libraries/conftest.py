import os

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def accelerate_has_no_state():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def replays(monkeypatch):
    """The graph of each replay so far."""
    graphs, replay = [], torch.anygpu.Graph.replay
    monkeypatch.setattr(torch.anygpu.Graph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs
