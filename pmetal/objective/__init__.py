"""The training objective, as pure functions: advantages, minibatches, the loss and its presets."""
