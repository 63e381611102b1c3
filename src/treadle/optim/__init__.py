"""The update: optimisers, phases, gradients, loss scaling, schedules and weight averaging."""
