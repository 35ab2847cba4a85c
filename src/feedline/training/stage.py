"""One stage as the module that a pipeline schedule calls.

Encoder stages pass on their hidden state; decoder stages pass on theirs and the encoder's output.
Token ids and masks never travel: every rank has the batch. The last stage returns each row's summed
loss. Shapes: B rows, S input tokens, T target tokens.

Nothing here may read a value from a GPU: the host would wait, and launch no kernels meanwhile.
"""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from feedline.models.dropout import NO_DROPOUT, Dropout
from feedline.models.network import Network
from feedline.training.arithmetic import Arithmetic

_IGNORED_LABEL = -100


class Stage(nn.Module):
    def __init__(self, network: Network, layers: range, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.network = network
        self.arithmetic = arithmetic
        split = network.config.encoder.layers
        # Each side numbers its own layers from 0.
        self.encoder_layers = range(layers.start, min(layers.stop, split))
        self.decoder_layers = range(max(layers.start, split) - split, layers.stop - split)
        self.is_last = layers.stop == network.config.depth
        self.batch_has_padding = True  # in its inputs; set for each batch, like `training`

    def forward(
        self,
        *received: Tensor,  # the first stage's tokens, or what the stage before has passed on
        encoder_mask: Tensor,  # [B, S]
        decoder_tokens: Tensor,  # [B, T]
        labels: Tensor,  # [B, T]
        loss_mask: Tensor,  # [B, T]
        dropout_keys: Tensor,  # [B], on the CPU
    ) -> Tensor | tuple[Tensor, Tensor]:
        network = self.network
        recompute = self.arithmetic.recompute
        dropout = NO_DROPOUT
        if self.training:
            dropout = Dropout(network.config.dropout, dropout_keys.numpy().view(np.uint64))
        # Without a mask, all rows share one bias. A CPU always takes the mask, because the order
        # of its gradient sums, and so the last bits of a run, would change.
        mask = encoder_mask if self.batch_has_padding or encoder_mask.is_cpu else None
        with self.arithmetic.autocast(labels.device):
            encoded = received[-1]
            if self.encoder_layers:
                encoded = network.run_encoder(
                    encoded, mask, self.encoder_layers, dropout, recompute
                )
            if not self.decoder_layers:
                return encoded.contiguous()
            x = decoder_tokens if self.decoder_layers.start == 0 else received[0]
            x = network.run_decoder(x, encoded, mask, self.decoder_layers, dropout, recompute)
            if self.is_last:
                return self._token_losses(x, labels, loss_mask).sum(dim=1)
            return x.contiguous(), encoded

    def _token_losses(self, x: Tensor, labels: Tensor, loss_mask: Tensor) -> Tensor:
        """[B, T], with zeros at the padding."""
        if x.is_cpu:
            # The head is the widest product in the model, so padding is left out of it.
            logits = self.network.logits(x[loss_mask]).to(x.dtype)
            losses = functional.cross_entropy(logits, labels[loss_mask], reduction="none")
            return x.new_zeros(labels.shape).masked_scatter(loss_mask, losses)
        # Leaving it out here would make the host wait for the number of real tokens.
        logits = self.network.logits(x.flatten(0, 1)).to(x.dtype)
        targets = labels.masked_fill(~loss_mask, _IGNORED_LABEL).flatten()
        losses = functional.cross_entropy(
            logits, targets, ignore_index=_IGNORED_LABEL, reduction="none"
        )
        return losses.view(labels.shape)
