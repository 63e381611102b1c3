"""Control on its own, without a trainer."""

from treadle import TrainConfig
from treadle.config.monitored import Monitored
from treadle.distributed.world import World
from treadle.engine.control import Control
from treadle.evaluation.monitor import Monitor
from treadle.state import State


def control(**options):
    config = TrainConfig(max_steps=9, **options)
    monitor = Monitor(config, state := State(), Monitored(config, ["valid"], {}, {}), [])
    return Control(config, state, World(), monitor)


def test_trigger_stays_due_until_it_is_done():
    ours, due = control(log_every="10 samples"), []
    for step in range(1, 7):
        ours.count_step(4, 4, skipped=False, had_loss=True)
        due.append(ours.is_due(ours.log))
        if step != 3:
            ours.log.done()
    assert due == [False, False, True, True, True, False]


def test_stop_counts_only_once_the_ranks_have_heard_of_it():
    (ours := control()).requests.stop = True
    assert ours.stop_reason() is None
    ours.sync()
    assert ours.stop_reason() == "requested" and ours.is_due(ours.validation["valid"])
