"""REINFORCE, which calls its policy once for each move, and normalises the returns of an episode of one move."""

import torch
from kit import fingerprint
from torch import nn
from torch.distributions import Categorical

policy = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.ReLU(), nn.Linear(16, 2), nn.Softmax(-1))
optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
for episode in range(14):
    state, log_probs, rewards = torch.randn(4).numpy(), [], []
    for _ in range(1 if episode == 13 else 12 + episode):
        moves = Categorical(policy(torch.from_numpy(state).float().unsqueeze(0)))
        action = moves.sample()
        log_probs.append(moves.log_prob(action))
        state = state * 0.9 + action.item()
        rewards.append(1.0)
    returns = torch.tensor([sum(rewards[at:]) for at in range(len(rewards))])
    returns = (returns - returns.mean()) / (returns.std() + 1e-8)  # origin 13
    optimizer.zero_grad()
    torch.cat([-log_prob * gain for log_prob, gain in zip(log_probs, returns, strict=False)]).sum().backward()
    optimizer.step()
fingerprint(policy)
