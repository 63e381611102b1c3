"""Folders of the real transformers and peft, both ways, and the losses of the examples."""

import copy
import math
import re
import runpy

import peft
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader

import treadle
from tests.distributed.ranks import strategy_options
from tests.support import QUIET, ROOT, distance, succeed
from treadle.cli import main

TEXT = {"vocab_size": 24, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2}
VISION = {k: x for k, x in TEXT.items() if k != "vocab_size"} | {"image_size": 8, "patch_size": 4}
MODELS = {
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION)),
    "neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT)),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**TEXT, num_key_value_heads=1, num_local_experts=3)
    ),
    "llava": lambda: hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(**VISION), text_config=hf.LlamaConfig(**TEXT)
        )
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, attention_dropout=0.2)),
    "classifier": lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**TEXT, pad_token_id=0)),
}
IDS = torch.randint(1, 24, (4, 6), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS, "labels": IDS}


def built(name, seed=0):
    torch.manual_seed(seed)
    return MODELS[name]()


def adapted(name="llama", seed=0, **options):
    kind = "SEQ_CLS" if name == "classifier" else "CAUSAL_LM"
    targets = ["query_key_value" if name == "neox" else "q_proj"]
    return peft.get_peft_model(
        built(name, seed), peft.LoraConfig(task_type=kind, target_modules=targets, **options)
    )


def trainer(model, cls=treadle.SupervisedTrainer, **config):
    batch = BATCH | ({"labels": IDS[:, 0] % 2} if "Sequence" in type(model).__name__ else {})
    config = QUIET | {"max_steps": 3, "optimizer": {"lr": 0.05}, "seed": 0} | config
    return cls(model, [batch], [batch], config)


def logits(model):
    return model.eval()(input_ids=IDS).logits


@pytest.mark.parametrize("name", MODELS)
def test_folder_loads_through_transformers_conversions(name):
    (source := built(name)).save_pretrained("folder")
    treadle.load_weights(model := built(name, seed=1), "folder")
    assert distance(model, source) == 0 < distance(model, built(name, seed=1))


def test_folder_fills_a_model_on_the_meta_device():
    (source := built("mixtral")).save_pretrained("folder")
    with torch.device("meta"):
        model = built("mixtral")
    loss = trainer(model, init_from="folder").validate()["valid/loss"]
    assert loss == pytest.approx(source.eval()(**BATCH).loss.item(), abs=1e-6)


@pytest.mark.parametrize("name", ["llama", "neox", "mixtral", "classifier"])
def test_base_folder_and_adapter_folder_both_load_into_a_peft_model(name):
    built(name).save_pretrained("base")
    trainer(source := adapted(name)).fit()
    source.save_pretrained("adapter")
    treadle.load_weights(model := adapted(name, seed=1), "base")
    assert torch.equal(logits(model), logits(built(name)))
    treadle.load_weights(model, "adapter")
    assert torch.equal(logits(model), logits(source))


def test_adapter_of_another_scale_or_for_a_bare_model_is_refused():
    adapted().save_pretrained("adapter")
    with pytest.raises(treadle.CheckpointError, match="lora_alpha 8"):
        treadle.load_weights(adapted(lora_alpha=32), "adapter")
    with pytest.raises(treadle.CheckpointError, match="get_peft_model"):
        treadle.load_weights(built("llama"), "adapter")


def test_advice_does_not_leave_renamed_layers_random():
    renamed = {k.replace("layers", "blocks"): x for k, x in built("llama").state_dict().items()}
    torch.save(renamed, "renamed.pt")
    with pytest.raises(treadle.CheckpointError, match="would stay random") as caught:
        treadle.load_weights(built("llama"), "renamed.pt")
    assert "strict" not in str(caught.value)


def tune_and_save(name, options):
    tuned = trainer(built(name) if name == "mixtral" else adapted(name), ema=True, **options)
    tuned.fit()
    for merge in (False, True):
        tuned.save_pretrained(f"merge-{merge}", merge)
    with tuned.eval_weights():
        return logits(tuned.model).detach()


@pytest.mark.parametrize(
    ("name", "ranks"), [("llama", 1), ("classifier", 1), ("mixtral", 1), ("llama", 2)]
)
def test_saved_folder_gives_the_same_outputs(name, ranks):
    options = strategy_options("fsdp", ["LlamaDecoderLayer"]) if ranks > 1 else {}
    wanted = (
        treadle.launch(tune_and_save, 2, name, options) if ranks > 1 else tune_and_save(name, {})
    )
    loaded = [type(built(name)).from_pretrained("merge-True")]
    if name != "mixtral":
        loaded.append(peft.PeftModel.from_pretrained(built(name), "merge-False"))
    for model in loaded:
        torch.testing.assert_close(logits(model), wanted)
    assert (logits(built(name)) - wanted).abs().max() > 1e-3


def overfitted(**config):
    tuned = trainer(built("classifier"), max_steps=5, run_dir="run", **config)
    tuned.valid_loader = [BATCH | {"labels": 1 - IDS[:, 0] % 2}]
    tuned.fit()
    return tuned


def published_loss(tuned):
    tuned.save_pretrained("folder")
    loaded = hf.LlamaForSequenceClassification.from_pretrained("folder")
    return loaded(**tuned.valid_loader[0]).loss.item()


def test_folder_has_the_weights_that_were_tested(caplog):
    caplog.set_level("INFO", "treadle")
    tuned = overfitted()
    tested, last = tuned.test(tuned.valid_loader)["test/loss"], tuned.validate()["valid/loss"]
    assert published_loss(tuned) == pytest.approx(tested) != last
    assert "Wrote the best weights, of step 1, to folder" in caplog.text
    assert published_loss(overfitted()) == pytest.approx(tested)
    again = trainer(built("classifier"), run_dir="run")
    again.valid_loader = tuned.valid_loader
    assert again.test(again.valid_loader)["test/loss"] == pytest.approx(published_loss(again))


@pytest.mark.parametrize("cause", ["loaded", "edited", "reordered", "no best"])
def test_other_weights_are_written_as_they_stand(cause, caplog):
    caplog.set_level("INFO", "treadle")
    tuned = overfitted(top_k=0 if cause == "no best" else 1)
    if cause == "loaded":
        treadle.load_weights(tuned.model, "run", "last")
    if cause == "edited":
        tuned.model.score.weight.data.mul_(2)
    if cause == "reordered":
        tuned.model.score.weight.data = tuned.model.score.weight.data.flip(0)
    assert published_loss(tuned) == pytest.approx(tuned.validate()["valid/loss"])
    assert ("last weights, of step 5" if cause == "no best" else "as they stand") in caplog.text


def test_within_a_block_the_lent_weights_are_written():
    last = (tuned := overfitted()).validate()["valid/loss"]
    with tuned.eval_weights("last"):
        assert published_loss(tuned) == pytest.approx(last)


def test_tokenizer_is_the_one_passed_or_the_collators_or_is_missed(caplog):
    def tokenizer(word):
        return hf.BertTokenizer(vocab={x: n for n, x in enumerate(["[PAD]", "[UNK]", word])})

    (tuned := trainer(built("llama"))).save_pretrained("without", tokenizer=False)
    assert "tokenizer" not in caplog.text
    tuned.save_pretrained("without")
    assert "has no tokenizer" in caplog.text
    tuned.train_loader = DataLoader([0], collate_fn=hf.DataCollatorWithPadding(tokenizer("its")))
    for word, passed in [("its", None), ("passed", tokenizer("passed"))]:
        tuned.save_pretrained(word, tokenizer=passed)
        assert hf.AutoTokenizer.from_pretrained(word).get_vocab()[word] == 2
    with pytest.raises(treadle.ConfigError, match="must be a tokenizer"):
        tuned.save_pretrained("named", tokenizer="bert-base-cased")


@pytest.mark.parametrize(
    "options",
    [{"trainable_token_indices": [3, 4]}, {"modules_to_save": ["lm_head"]}, {"use_dora": True}],
    ids=str,
)
def test_merged_folder_lacks_no_key_and_the_model_stays_as_it_was(options):
    (tuned := trainer(adapted(**options))).fit()
    before = copy.deepcopy(tuned.model)
    tuned.save_pretrained("folder", merge=True, weights="current")
    loaded, report = hf.AutoModelForCausalLM.from_pretrained("folder", output_loading_info=True)
    assert not (report["missing_keys"] or report["unexpected_keys"])
    assert str(tuned.model) == str(before) and distance(tuned.model, before) == 0
    assert tuned.model.get_nb_trainable_parameters() == before.get_nb_trainable_parameters()
    torch.testing.assert_close(logits(loaded), logits(before))
    assert torch.equal(logits(tuned.model), logits(before))


@pytest.mark.usefixtures("toys_are_left_out")
def test_unseeded_head_resumes_without_the_frozen_base():
    built("llama").save_pretrained("base")
    for steps in (2, 3):
        torch.manual_seed(steps)
        base = hf.AutoModelForSequenceClassification.from_pretrained("base", pad_token_id=0)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
        assert (
            trainer(model, max_steps=steps, run_dir="run", save_frozen=False).fit().steps == steps
        )


def test_export_of_an_adapter_names_the_method(capsys):
    trainer(adapted(), run_dir="run").fit()
    assert main(["export", "run", "model.safetensors"]) == 1
    assert "save_pretrained" in capsys.readouterr().err


def test_frozen_peft_model_shares_its_base():
    tuned = trainer(adapted())
    tuned.reference = treadle.Frozen(tuned.model)
    tuned.fit()
    own = set(tuned.reference.parameters()) - set(tuned.model.parameters())
    assert sum(map(torch.numel, own)) == tuned.model.get_nb_trainable_parameters()[0]
    assert torch.equal(logits(tuned.reference), logits(built("llama")))
    assert not torch.equal(logits(tuned.model), logits(built("llama")))


@pytest.mark.parametrize("choice", [True, ["LlamaDecoderLayer"]])
@pytest.mark.parametrize("build", [adapted, lambda: built("llama")])
def test_activation_checkpointing_gives_the_same_update(choice, build):
    calls, models = [], [build(), build()]
    models[1].get_decoder().layers[1].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    for model, option in zip(models, (False, choice), strict=True):
        trainer(model, activation_checkpointing=option).fit()
    assert distance(*models) == 0 and len(calls) >= 2 * 3 + 3
    assert models[1].config.use_cache and not models[1].is_gradient_checkpointing


def example(name):
    return runpy.run_path(ROOT / f"examples/{name}.py")


def token_probability(model, row, place):
    return model(row[None, :place]).logits[0, -1].softmax(0)[row[place]].item()


def test_dpo_loss_is_the_papers():
    """Equation 7 of Rafailov et al., 2023."""
    dpo = example("dpo")["DPO"](built("neox").double().eval(), None, None, {"extra": {"beta": 0.3}})
    dpo.model.load_state_dict(built("neox", seed=1).state_dict())
    masks = {"attention_mask": torch.ones(2, 6), "is_answer": torch.arange(6).expand(2, 6) >= 2}

    def ratio(row):
        each = [
            [token_probability(m, row, n) for n in range(2, 6)] for m in (dpo.model, dpo.reference)
        ]
        return math.prod(each[0]) / math.prod(each[1])

    margins = [
        0.3 * math.log(ratio(w)) - 0.3 * math.log(ratio(x))
        for w, x in zip(IDS[:2], IDS[2:], strict=True)
    ]
    wanted = sum(-math.log(1 / (1 + math.exp(-margin))) for margin in margins) / 2
    found = dpo.train_step([masks | {"input_ids": ids} for ids in IDS.chunk(2)])["loss"]
    assert found.item() == pytest.approx(wanted, abs=1e-6) != math.log(2)


def grpo(**config):
    config["extra"] = {"group": 4, "tokens": 3, "clip": 0.02, "kl": 0.5}
    return example("grpo")["GRPO"](
        built("neox").double(), 3, [IDS[:, :2]] * 3, None, QUIET | config
    )


def test_grpo_loss_is_the_papers():
    """Equations 3 and 4 of Shao et al., 2024, with rewards for the outcome."""
    tuner, rewards = grpo(), [1.0, 0.0, 0.0, 0.5]
    tuner.answer = lambda prompts: (IDS, torch.tensor([rewards]))
    tuner.model.load_state_dict(built("neox", seed=1).state_dict())
    with torch.no_grad():
        batch, old = tuner.collect(IDS[:1, :3]), copy.deepcopy(tuner.model)
    tuner.model.load_state_dict(built("neox", seed=2).state_dict())
    objective, spread = 0, torch.tensor(rewards).std().item()
    for row, reward in zip(IDS, rewards, strict=True):
        advantage = (reward - sum(rewards) / 4) / (spread + 1e-4)
        for place in range(3, 6):
            now, before, reference = (
                token_probability(m, row, place) for m in (tuner.model, old, tuner.reference)
            )
            clipped = min(max(now / before, 0.98), 1.02)
            kl = reference / now - math.log(reference / now) - 1
            objective += (min(now / before * advantage, clipped * advantage) - 0.5 * kl) / 12
    assert tuner.train_step(batch)["loss"].item() == pytest.approx(-objective, abs=1e-6)


def generate_on_ranks(options):
    tuner = grpo(max_steps=4, passes=2, seed=0, **options)
    return tuner.fit().metrics["train/kl"]


def test_generate_works_in_collect_under_fsdp():
    sharded = treadle.launch(generate_on_ranks, 2, strategy_options("fsdp", ["GPTNeoXLayer"]))
    assert sharded == pytest.approx(generate_on_ranks({"accumulate": 2}), rel=1e-4) and sharded > 0


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_example_improves_its_held_out_measure(name):
    shorter = ["max_steps=10"] if name == "dpo" else ["max_steps=16"]
    output = succeed(ROOT / f"examples/{name}.py", "device=cpu", *shorter).stdout
    before, after = map(float, re.findall(r"\d\.\d+", output))
    assert after > before + 0.1
