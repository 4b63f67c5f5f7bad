"""`--reward-model`: a sequence classifier as a reward."""
