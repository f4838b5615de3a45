"""Epochs with validation, workers, a scheduler, early stopping, `DataParallel` and a loss that is a module."""

import copy

import torch
from kit import fingerprint
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Slices(Dataset):
    def __init__(self, count):
        self.images, self.has_blank = torch.rand(count, 1, 8, 8), False

    def __len__(self):
        return len(self.images)

    def __getitem__(self, at):
        mask = (self.images[at] > 0.5).float()
        return {"image": self.images[at], "mask": mask * (not self.has_blank or at != 9), "name": f"slice{at}"}


class Tversky(nn.Module):
    def forward(self, logits, mask):
        hits = (logits.sigmoid() * mask).sum((1, 2, 3))
        return 1 - (hits / mask.sum((1, 2, 3))).mean()  # origin 14


model = nn.DataParallel(
    nn.Sequential(nn.LazyConv2d(4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 1, 1))
)
model(torch.rand(2, 1, 8, 8))
loaders = {"train": DataLoader(Slices(24), 4, num_workers=1), "val": DataLoader(Slices(8), 4)}
criterion, optimizer = Tversky(), torch.optim.Adam(model.parameters())
scheduler, least = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), 9.0
for epoch in range(3):
    loaders["train"].dataset.has_blank = epoch == 2
    for phase, loader in loaders.items():
        model.train(phase == "train")
        total = 0.0
        for batch in loader:
            optimizer.zero_grad()
            with torch.set_grad_enabled(phase == "train"):
                loss = criterion(model(batch["image"].to("cpu")), batch["mask"].to("cpu"))
                if phase == "train":
                    loss.backward()
                    optimizer.step()
            total += loss.item()
    scheduler.step(total)
    if total < least:
        least, best = total, copy.deepcopy(model)
        torch.save(model.module, "best.pt")
fingerprint(model, best)
