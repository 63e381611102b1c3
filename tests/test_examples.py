import re
from pathlib import Path

import pytest
import torch

from tests.distributed.ranks import needs_fsdp
from tests.support import ROOT, checkpoints, distance, newest, rows, succeed

pytestmark = pytest.mark.slow


def run(name, *overrides):
    return succeed(ROOT / f"examples/{name}.py", "device=cpu", "run_dir=run", *overrides).stdout


def figures(output):
    return [float(number) for number in re.findall(r"\d+\.\d+", output)]


def test_mnist_reaches_its_accuracy_and_draws_its_curves():
    output = run("mnist", "max_epochs=3")
    assert figures(output)[0] >= 0.96 and "--logdir" in output and Path("run/curves.png").exists()


def test_gan():
    before, after = figures(run("gan", "max_samples=3200", "extra.classifier_epochs=1"))[:2]
    assert after < before and list(Path("run/images").glob("*samples*.png"))


def test_darcy():
    assert max(figures(run("darcy", "max_epochs=4", "extra.samples=200"))[:2]) < 0.4
    assert len(list(Path("run/images").iterdir())) == 2


def test_burgers_beats_repeating_the_first_frame():
    rollout, repeated = figures(run("burgers", "max_epochs=2", "extra.samples=150"))[:2]
    assert rollout < repeated / 2


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("darcy", {"train_16": (16, 16), "test_16": (16, 16), "test_32": (32, 32)}),
        ("burgers", {"train_16": (17, 16), "test_16": (17, 16)}),
    ],
)
def test_files_are_read_from_a_named_folder(name, shapes):
    for part, shape in shapes.items():
        torch.save(
            {"x": torch.rand(4, *shape) > 0.5, "y": torch.rand(4, *shape)}, f"{name}_{part}.pt"
        )
    assert "Relative L2 error" in run(name, "max_epochs=1", "extra.data=.")


def test_sweep():
    assert "of 2 trials" in run("sweep", "max_steps=5", "extra.trials=2")
    assert checkpoints("run/trial-1") == [5]


def test_language_model_learns_and_resumes_exactly():
    import tokenizers
    import transformers

    vocabulary = {letter: index for index, letter in enumerate("?abcdefgh0123456789 ")}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained("tiny")
    shape = transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=1, n_positions=128)
    transformers.GPT2LMHeadModel(shape).save_pretrained("tiny")
    Path("text.txt").write_text("\n\n".join(f"{n} " + "abcd " * (n % 7) for n in range(100)))
    options = "extra.model=tiny", "extra.text=text.txt", "optimizer.lr=1e-2", "keep_last=all"
    before, after = figures(run("finetune_lm", *options))
    assert after < before / 2
    run("finetune_lm", *options, "run_dir=again", "resume=run/checkpoints/step-00000020.pt")
    assert distance(newest("run")["model"], newest("again")["model"]) == 0


def test_retrieval_learns():
    import tokenizers
    import transformers

    vocabulary = {letter: index for index, letter in enumerate("?_abcdefghijklmnopqrstuvwxyz ")}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="_").save_pretrained(
        "tiny"
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    shape = transformers.BertConfig(vocab_size=29, num_attention_heads=1, **sizes)
    transformers.BertModel(shape).save_pretrained("tiny")
    output = run("retrieval", "extra.model=tiny", "extra.held_out=50", "optimizer.lr=1e-2")
    losses = [row["valid/loss"] for row in rows("run")]
    assert "Recall at 1" in output and losses[-1] < losses[0]


@needs_fsdp
def test_pretraining_moves_from_two_by_two_ranks_to_one_process():
    options = "max_tokens=40k", "extra.width=32", "save_every=10 steps", "keep_last=all"
    ranks = "-m", "torch.distributed.run", "--nproc-per-node=4", "--rdzv-backend=c10d"
    ranks += "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    script = ROOT / "examples/pretrain_lm.py", "device=cpu", "distributed.tensor_parallel=2"
    first, last = figures(succeed(*ranks, *script, "run_dir=mesh", *options).stdout)
    alone = run("pretrain_lm", *options, "resume=mesh/checkpoints/step-00000010.pt")
    assert last < first - 2 and figures(alone) == pytest.approx([first, last], abs=2e-3)
