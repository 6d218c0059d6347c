"""A training script with three mistakes. Run it with: python -m safetorch docs/example.py"""

import torch
from torch import nn

torch.manual_seed(0)
lstm, head = nn.LSTM(1, 16, batch_first=True), nn.Linear(16, 1)
optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()], lr=0.01)
waves = torch.linspace(0, 240, 4 * 601, dtype=torch.float64).sin().reshape(4, 601, 1)

state = None
for start in range(0, 600, 10):
    seen, following = waves[:, start : start + 10], waves[:, start + 1 : start + 11]
    out, state = lstm(seen, state)
    loss = (head(out).view(-1) - following.view(-1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.4f}")
