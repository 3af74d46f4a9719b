"""Recovery of latent states from transition counts."""
