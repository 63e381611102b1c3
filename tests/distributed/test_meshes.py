"""On four ranks, every mesh gives what one process gives."""

import os
import signal

import pytest
import torch
import torch.nn.functional as F

from tests.distributed.language import MESHES, Language, model, text, trainer
from tests.distributed.ranks import needs_fsdp, run_cases, whole
from tests.support import assert_identical, distance, hook, rows, stop_at, weights
from treadle import ConfigError, Phase, load_weights
from treadle.distributed.world import World
from treadle.metrics import Gathered

pytestmark = [pytest.mark.slow, needs_fsdp]
MAIN = ("sharded", "replicated", "tensor")


class Counting(Language):
    def valid_metrics(self):
        return {"rows": vars(self).setdefault("_rows", Gathered(len))}

    def valid_step(self, batch):
        self._rows.update(batch[0])
        return self.train_step(batch)


def outcome(fitted):
    result = fitted.fit()
    with fitted.eval_weights():
        average, lent = weights(fitted.model), fitted.model(text().dataset[:2][0]).detach()
    outputs = {"predicted": fitted.predict(text(5)), "lent": lent}
    tested = fitted.test(text(7), "last")
    return whole(fitted.model), average | outputs, rows(result.run_dir), tested


def plain(mesh, same_blocks=False):
    net, more = model(recomputes=same_blocks), {"same_blocks": same_blocks}
    return outcome(trainer(mesh, Counting, net, more=more))


def ddp():
    return outcome(trainer(None, Counting, strategy="ddp"))


def noisy_resume(mesh):
    """A signal reaches only the last rank, which is the first of no group."""

    def build(name, *callbacks):
        return trainer(mesh, net=model(dropout=0.3), run_dir=f"{name} {mesh}", callbacks=callbacks)

    def interrupt(t):
        if (t.state.step, t.world.rank) == (2, 3):
            os.kill(os.getpid(), signal.SIGTERM)

    (straight := build("straight")).fit()
    with pytest.raises(SystemExit):
        build("resumed", hook(on_step_end=interrupt)).fit()
    (resumed := build("resumed")).fit()
    return [(whole(t.model), rows(t.config.run_dir)[-1]) for t in (straight, resumed)]


class Spoilt(Language):
    def train_step(self, batch):
        loss = super().train_step(batch)
        here = (
            self.model.training and self.state.step == 1 and self.world.rank == self.world.size - 1
        )
        return loss * float("nan") if here else loss


def with_nan(mesh):
    (fitted := trainer(mesh, Spoilt, train=text())).fit()
    return whole(fitted.model), fitted.state.skipped_steps


def moving(*meshes):
    for step, mesh in enumerate(meshes, 2):
        (fitted := trainer(mesh, run_dir="moving", callbacks=[stop_at(step)])).fit()
    return whole(fitted.model)


def info_nce(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


class Pairs(Language):
    def phases(self):
        return [Phase("train", self.build_optimizer(), embed=self.embed, joint_loss=info_nce)]

    def embed(self, batch):
        return self.model(batch[0])[:, 0], self.model(batch[0].flip(1))[:, 1]

    def batch_weight(self, batch):
        return len(batch[0])


def contrastive(mesh):
    (fitted := trainer(mesh, Pairs)).fit()
    return whole(fitted.model)


def round_trips(same_blocks):
    calls, usual = [], World.max
    fitted = trainer("sharded", train=text(32), more={"same_blocks": same_blocks}, max_steps=3)
    fitted.batch_weight = lambda batch: 1
    fitted.train_step = lambda batch: fitted.model(batch[0]).mean()
    fitted.callbacks = [hook(on_step_end=lambda t: calls.append("step"))]
    World.max = lambda *arguments: calls.append("max") or usual(*arguments)
    try:
        fitted.fit()
    finally:
        World.max = usual
    return "".join(calls).split("step")[1].count("max")


class Narrow(Language):
    def train_step(self, batch):
        self.state.extra["gathered"] = str(self.model.head.weight.dtype)
        return super().train_step(batch)

    def before_update(self):
        self.state.extra["reduced"] = str(self.model.head.weight.grad.dtype)


def narrow(mesh, dtype):
    fitted = trainer(mesh, Narrow, model(dtype=torch.float32), more={"param_dtype": dtype})
    fitted.fit()
    return whole(fitted.model), fitted.state.extra


class Untying(Language):
    def parallelize(self, mesh):
        from torch.distributed.tensor import parallel as tp

        tp.parallelize_module(self.model, mesh, {"head": tp.ColwiseParallel()})


class Planless(Language):
    def parallelize(self, mesh): ...


def refused(cls, more):
    trainer("tensor", cls, more=more).fit()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("meshes")


@pytest.fixture(scope="module")
def outcomes(folder):
    cases = {("plain", mesh): (plain, mesh) for mesh in MESHES}
    cases |= {("same", mesh): (plain, mesh, True) for mesh in MAIN}
    cases |= {(f.__name__, mesh): (f, mesh) for f in (noisy_resume, with_nan) for mesh in MAIN}
    cases |= {("trips", same): (round_trips, same) for same in (False, True)}
    cases |= {("narrow", dtype): (narrow, "tensor", dtype) for dtype in (None, "bf16")}
    cases |= {
        ("plain", "ddp"): (ddp,),
        "moving": (moving, "tensor", "replicated", "tensor alone", "sharded"),
        "contrastive": (contrastive, "tensor"),
        "multiple of 6 ranks": (refused, Language, {"replicate": 3}),
        "are tied": (refused, Untying, {}),
        "split no parameter": (refused, Planless, {}),
    }
    return run_cases(4, cases, folder)


def test_every_mesh_keeps_every_promise(outcomes, folder, subtests):
    """One test, so that the ranks are started once."""
    alone = plain(None)
    for key in [key for key in outcomes if key[0] in ("plain", "same")]:
        with subtests.test(str(key)):
            for live, average, logged, tested in outcomes[key]:
                assert distance(live, alone[0]) < 1e-9 and distance(average, alone[1]) < 1e-9
                assert logged == [pytest.approx(row, abs=1e-9) for row in alone[2]]
                assert tested == pytest.approx(alone[3], abs=1e-9) and tested["test/rows"] == 7

    for mesh in MAIN:
        with subtests.test(f"a resume and a NaN, {mesh}"):
            assert_identical(*outcomes["noisy_resume", mesh][0])
            expected, _ = with_nan(None)
            for live, skipped in outcomes["with_nan", mesh]:
                assert skipped == 1 and distance(live, expected) < 1e-9 < distance(live, alone[0])

    with subtests.test("a checkpoint moves from mesh to mesh, and to one process"):
        (last := trainer(run_dir=folder / "moving")).fit()
        assert distance(last.model, alone[0]) < 1e-9 < distance(outcomes["moving"][0], alone[0])
    with subtests.test("a joint loss"):
        assert distance(outcomes["contrastive"][0], contrastive(None)) < 1e-9
    with subtests.test("same_blocks saves a round trip for each block, and one more"):
        assert outcomes["trips", False][0] - outcomes["trips", True][0] == 3
    with subtests.test("param_dtype"):
        (wide, _), (narrowed, seen) = (outcomes["narrow", dtype][0] for dtype in (None, "bf16"))
        assert seen == {"gathered": "torch.bfloat16", "reduced": "torch.float32"}
        assert 0 < distance(wide, narrowed) < 0.1
    for words in ("multiple of 6 ranks", "are tied", "split no parameter"):
        with subtests.test(words):
            assert all(kind == "ConfigError" and words in said for kind, said, _ in outcomes[words])


def test_one_process_makes_the_update_of_one_big_batch():
    """The meshes are compared with this run, so it is compared with a plain loop."""
    began = []
    start = hook(on_fit_start=lambda t: began.append(weights(t.model)))
    options = {"optimizer": {"class": "SGD", "lr": 0.1}, "grad_clip": None, "max_steps": 1}
    (fitted := trainer(train=text(), callbacks=[start], **options)).fit()
    (reference := model("cpu")).load_state_dict(began[0])
    words, targets = text().dataset[:8]
    F.cross_entropy(reference(words).flatten(0, 1), targets.flatten()).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    assert distance(fitted.model, reference) < 1e-12 < distance(began[0], reference)
    load_weights(reference, fitted.fit().run_dir, ema=False)
    assert distance(fitted.model, reference) == 0


def test_a_mesh_needs_its_ranks_and_its_strategy():
    with pytest.raises(ConfigError, match="multiple of 2 ranks, but this job has 1"):
        trainer("replicated")
    with pytest.raises(ConfigError, match=r"param_dtype .* set strategy: fsdp"):
        trainer(distributed={"param_dtype": "bf16"}).fit()
