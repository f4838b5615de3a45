"""DQN: acting between updates, a replay memory, a target network that is overwritten, and masked actions."""

import collections
import random

import torch
from kit import fingerprint
from torch import nn

policy, target = (nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3)) for _ in range(2))
optimizer, memory = torch.optim.AdamW(policy.parameters(), 1e-3, amsgrad=True), collections.deque(maxlen=40)
state, legal = torch.randn(1, 4), torch.tensor([True, True, False])
for _ in range(60):
    with torch.no_grad():
        action = policy(state).masked_fill(~legal, -torch.inf).max(1).indices.view(1, 1)
    following = torch.randn(1, 4)
    memory.append((state, action, following, state[:, 0]))
    state = following
    if len(memory) < 16:
        continue
    states, actions, nexts, rewards = map(torch.cat, zip(*random.sample(memory, 16), strict=False))
    values, going_on = torch.zeros(16), nexts[:, 1] < 1
    with torch.no_grad():
        values[going_on] = target(nexts[going_on]).masked_fill(~legal, -torch.inf).max(1).values
    loss = nn.SmoothL1Loss()(policy(states).gather(1, actions), (values * 0.99 + rewards).unsqueeze(1))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(policy.parameters(), 100)
    optimizer.step()
    old = target.state_dict()
    target.load_state_dict({key: new * 0.005 + old[key] * 0.995 for key, new in policy.state_dict().items()})
fingerprint(policy, target)
