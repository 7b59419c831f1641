"""A small causal transformer, and batches for it that need no download."""

import torch
from torch import nn

VOCABULARY, WIDTH, LENGTH = 257, 128, 32


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def loss_on_batch(model, step, rank, device):
    """The task is to count in threes. A batch depends only on the step and the rank."""
    generator = torch.Generator().manual_seed(step * 100_003 + rank)
    starts = torch.randint(VOCABULARY, (8, 1), generator=generator)
    tokens = ((starts + 3 * torch.arange(LENGTH + 1)) % VOCABULARY).to(device)
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
