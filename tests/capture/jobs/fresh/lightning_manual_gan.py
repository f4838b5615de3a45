"""Lightning with manual optimization and two optimizers. The critic's sigmoid saturates on one batch."""

import lightning as L
import torch
from kit import fingerprint
from torch import nn


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(3, 2), nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())

    def training_step(self, real):
        opt_g, opt_d = self.optimizers()
        z = torch.randn(len(real), 3)
        self.toggle_optimizer(opt_g)
        self.manual_backward(-self.critic(self.generator(z)).log().mean())
        opt_g.step()
        opt_g.zero_grad()
        self.untoggle_optimizer(opt_g)
        self.toggle_optimizer(opt_d)
        on_real = -torch.log(self.critic(real)).mean()  # origin 11
        self.manual_backward(on_real - torch.log(1 - self.critic(self.generator(z).detach())).mean())
        opt_d.step()
        opt_d.zero_grad()
        self.untoggle_optimizer(opt_d)

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 1e-3) for net in (self.generator, self.critic)]


data = torch.randn(15 * 4, 2)
data[44], data[45] = 1e5, -1e5
gan = Gan()
trainer = L.Trainer(
    max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(gan, torch.utils.data.DataLoader(data, 4))
fingerprint(gan)
