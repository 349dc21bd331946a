"""The Trainer's `sync_batchnorm`, for networks with timm's layers."""

from pytorch_lightning.plugins import TorchSyncBatchNorm
from torch import nn


class TimmSyncBatchNorm(TorchSyncBatchNorm):
    """Lightning's own conversion drops the activation inside timm's `BatchNormAct2d`."""

    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm

        self.originals = dict(model.named_modules(remove_duplicate=False))
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        """Put the original layers back, with the trained weights and statistics."""
        for name, original in self.originals.items():
            if (converted := model.get_submodule(name)) is not original:
                original.load_state_dict(converted.state_dict())
                model.set_submodule(name, original.train(converted.training))
        return model
