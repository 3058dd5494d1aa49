"""What can be pickled of a log names nothing private, and the rest says what to do instead."""

import pickle

import pytest
from offloaded_steps import chain, log_of

import finegrad


@pytest.fixture(scope="module")
def log():
    model, x = chain()
    return log_of(model, lambda: model(x).sum())


def test_accesses_and_saves_are_pickled_under_public_names(log):
    record = next(record for record in log.tensors if record.saved)
    stored = pickle.dumps((record.accesses, record.saved_by))
    assert b"finegrad._" not in stored
    assert pickle.loads(stored) == (record.accesses, record.saved_by)


def test_logs_and_plans_are_refused_with_the_remedy(log):
    for each in (log, finegrad.track()):
        with pytest.raises(TypeError, match=r"log\.save"):
            pickle.dumps(each)
    with pytest.raises(TypeError, match="Make another from a log"):
        pickle.dumps(log.offload(1.0))
