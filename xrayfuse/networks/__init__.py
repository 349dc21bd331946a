"""Custom CNNs, backbones, and the LightningModules that train them."""
