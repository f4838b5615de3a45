"""PPO normalises the advantages of each minibatch. One rollout leaves a last minibatch of a single step."""

import torch
from kit import fingerprint
from torch import nn
from torch.distributions import Normal


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2)), nn.Linear(4, 1)
        self.logstd = nn.Parameter(torch.zeros(2))

    def act(self, obs, action=None):
        dist = Normal(self.actor(obs), self.logstd.exp(), validate_args=False)
        action = dist.sample() if action is None else action
        return action, dist.log_prob(action).sum(-1), self.critic(obs).squeeze(-1)


agent = Agent()
opt = torch.optim.Adam(agent.parameters(), 3e-4)
for length in (32, 32, 32, 33, 32):
    obs, actions, logps, values, rewards = (torch.zeros(length, *shape) for shape in ((4,), (2,), (), (), ()))
    for t in range(length):
        obs[t] = torch.randn(4)
        with torch.no_grad():
            actions[t], logps[t], values[t] = agent.act(obs[t])
        rewards[t] = -actions[t].pow(2).sum()
    advantages = rewards - values
    for batch in torch.randperm(length).split(8):
        _, logp, value = agent.act(obs[batch], actions[batch])
        adv = advantages[batch]
        adv = (adv - adv.mean()) / (adv.std() + 1e-8)  # origin 16
        ratio = (logp - logps[batch]).exp()
        loss = (
            torch.max(-adv * ratio, -adv * ratio.clamp(0.8, 1.2)).mean() + 0.5 * (value - rewards[batch]).pow(2).mean()
        )
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        opt.step()
fingerprint(agent)
