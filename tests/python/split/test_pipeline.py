"""The example's two processes find the gradients of one."""

import torch

from examples import pipeline

STEPS = 3


def test_the_pipelines_gradients_are_those_of_one_process(tmp_path):
    torch.multiprocessing.spawn(pipeline.train, (tmp_path, STEPS), nprocs=2)
    model = torch.nn.Sequential(*pipeline.make_stages())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(STEPS):
        inputs, targets = pipeline.make_batches(step)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    got = [gradient for rank in (0, 1) for gradient in torch.load(tmp_path / f"{rank}.pt")]
    torch.testing.assert_close(got, [weight.grad for weight in model.parameters()])
