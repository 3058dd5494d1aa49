"""The digits example learns while it is rewired, and draws its plot."""

import sys

import matplotlib.image

from examples import dagnet_digits


def test_it_learns_and_keeps_its_number_of_edges():
    net, history = dagnet_digits.train(epochs=8, share=0.3, seed=0)
    assert any(epoch.rewired for epoch in history)
    assert net.n_edges == dagnet_digits.EDGES
    assert history[-1].test_error < 0.1


def test_it_writes_a_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--epochs", "1", "--plot", str(tmp_path / "plot.png")])
    dagnet_digits.main()
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0.05
    assert "pruned and regrown: test accuracy" in capsys.readouterr().out
