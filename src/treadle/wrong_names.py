"""The names that other libraries use, each with a pointer to what Treadle calls the same thing."""


def _by_other_name(names: dict[str, str]) -> dict[str, str]:
    return {other: ours for ours, others in names.items() for other in others.split()}


#: What to write in place of an unknown option.
OPTIONS = _by_other_name(
    {
        "Did you mean 'grad_clip'?": "clip clip_grad clip_grad_norm clip_norm max_grad_norm "
        "max_norm gradient_clip_val grad_clip_norm",
        "Did you mean 'accumulate'?": "accumulate_grad_batches gradient_accumulation_steps",
        "Did you mean 'optimizer.lr'?": "lr learning_rate",
        "Did you mean 'optimizer.weight_decay'?": "weight_decay",
        "Did you mean 'max_epochs'?": "epochs num_epochs n_epochs num_train_epochs",
        "Did you mean 'run_dir'?": "output_dir log_dir save_dir checkpoint_dir default_root_dir",
        "Set 'precision' to bf16 or fp16.": "amp bf16 fp16 mixed_precision",
        "Did you mean 'patience'?": "early_stopping early_stopping_patience",
        "Give that to the DataLoader, or keep it under extra.": "batch_size num_workers",
    }
)
#: What to read in place of an attribute that a trainer does not have.
ATTRIBUTES = _by_other_name(
    {
        "state.step": "step global_step iteration",
        "state.epoch": "epoch current_epoch",
        "world.rank": "rank global_rank",
        "world.size": "world_size",
        "world.is_main": "is_main is_global_zero is_main_process",
    }
)
#: The method to define in place of one that Treadle would never call.
METHODS = _by_other_name(
    {
        "train_step": "training_step",
        "valid_step": "validation_step val_step eval_step",
        "valid_step, which test calls too": "test_step",
        "build_optimizer": "configure_optimizers optimizer_step",
        "step_scheduler": "lr_scheduler_step",
        "on_fit_start": "on_train_start on_train_begin",
        "on_epoch_start": "on_train_epoch_start on_epoch_begin",
        "on_step_start": "on_train_batch_start on_batch_start on_batch_begin on_step_begin",
        "backward": "on_before_backward",
        "before_update": "on_before_optimizer_step on_after_backward configure_gradient_clipping",
        "on_step_end": "on_train_batch_end on_batch_end on_before_zero_grad",
        "on_valid_start": "on_validation_start on_validation_epoch_start on_test_epoch_start",
        "on_valid_end": "on_validation_end on_validation_epoch_end validation_epoch_end "
        "on_test_end on_test_epoch_end",
        "on_epoch_end": "on_train_epoch_end training_epoch_end",
        "on_fit_end": "on_train_end",
        "state_dict": "on_save_checkpoint on_load_checkpoint",
    }
)
