"""The parts that `Trainer.fit` drives."""
